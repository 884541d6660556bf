"""Deep and transparent images stay visible, and look the same wherever they are decoded."""

import io
import json
import re
import runpy
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image, PngImagePlugin

import parfocal
from parfocal.config.loader import load_recipe
from parfocal.data.audit.scan import _digest, _seen
from parfocal.data.decode import pixel_limit
from parfocal.data.decode.decoder import USUAL_TONES, Tones, decode, detached, open_image
from parfocal.data.decode.depth import from_values
from parfocal.data.decode.tones import Look, tones_for
from parfocal.models.weights.stored import read_metadata
from parfocal.training.setup.assembly import assemble, assemble_resolved

VALUES = np.random.RandomState(0).randint(0, 4096, (16, 32, 3)).astype(np.uint16)
GREY = VALUES[..., :1].repeat(3, 2)
OPAQUE = np.full((16, 32, 1), 65535, np.uint16)
TINY = {"model.name": "test_resnet", "model.pretrained": False, "data.size": 16, "train.batch_size": 4}
TINY |= {"augment.crop": "center", "augment.flip": 0, "data.crop_fraction": 1, "data.resize": "squash"}


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def opened(data):
    return open_image(io.BytesIO(data))


def png(values):
    height, width, channels = values.shape
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBB3x", width, height, 16, {2: 4, 3: 2, 4: 6}[channels])
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        for name, data in [(b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    )


def tiff(values, order="<", *, packed=False, planar=False, tiled=False, turn=1):
    height, width, _ = values.shape
    planes = np.moveaxis(values, 2, 0) if planar else [values]
    parts = [(zlib.compress if packed else bytes)(plane.astype(f"{order}u2").tobytes()) for plane in planes]
    lengths = [len(part) for part in parts]
    starts = np.cumsum([8, *lengths[:-1]]).tolist()
    tags = {256: [width], 257: [height], 258: [16] * 3, 259: [8 if packed else 1], 262: [2], 274: [turn], 277: [3]}
    tags |= {322: [width], 323: [height], 324: starts, 325: lengths} if tiled else {273: starts, 279: lengths}
    body, entries = b"".join(parts), b""
    for tag, numbers in sorted((tags | {284: [1 + planar]}).items()):
        entries += struct.pack(f"{order}HHII", tag, 4, len(numbers), numbers[0] if len(numbers) == 1 else 8 + len(body))
        body += struct.pack(f"{order}{len(numbers)}I", *numbers)
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return header + body + struct.pack(f"{order}H", len(entries) // 12) + entries + bytes(4)


def icon(colour, side=8):
    image = Image.new("RGBA", (24, 24))
    image.paste(colour, (3, 5, 3 + side, 20))
    return image


def chosen(images, preferred=USUAL_TONES):
    return tones_for([Look.at(detached(image, 3)) for image in images], preferred)


FILES = {
    "grey PNG": (saved(Image.fromarray(VALUES[..., 0])), GREY),
    "grey TIFF": (saved(Image.fromarray(VALUES[..., 0].astype(">u2")), "TIFF"), GREY),
    "PGM": (b"P5 32 16 65535\n" + VALUES[..., 0].astype(">u2").tobytes(), GREY),
    "PPM": (b"P6 32 16 65535\n" + VALUES.astype(">u2").tobytes(), VALUES),
    "RGB PNG": (png(VALUES), VALUES),
    "RGBA PNG": (png(np.dstack([VALUES, OPAQUE])), VALUES),
    "LA PNG": (png(np.dstack([VALUES[..., 0], OPAQUE])), GREY),
    "TIFF": (tiff(VALUES), VALUES),
    "big-endian": (tiff(VALUES, ">"), VALUES),
    "deflated": (tiff(VALUES, ">", packed=True), VALUES),
    "turned": (tiff(VALUES[::-1, ::-1], turn=3), VALUES),
    "planar": (tiff(VALUES, ">", planar=True), VALUES),
    "planar, deflated, turned": (tiff(VALUES[::-1, ::-1], planar=True, packed=True, turn=3), VALUES),
    "planar tiles": (tiff(VALUES, planar=True, packed=True, tiled=True), VALUES),
}


@pytest.mark.parametrize("kind", FILES)
def test_all_twelve_bits_count(kind):
    data, values = FILES[kind]
    assert (tones := chosen([opened(data)])) == Tones(4095)
    expected = np.rint(values / 4095 * 255)
    assert np.array_equal(decode(opened(data), 3, tones=tones), expected)
    mirrored = detached(opened(data), 3).transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    assert np.array_equal(decode(mirrored, 3, tones=tones), expected[:, ::-1])


def test_the_usual_tones_are_those_of_models_that_state_none():
    assert np.array_equal(decode(opened(png(VALUES)), 3), VALUES >> 8)
    assert np.array_equal(decode(opened(FILES["grey PNG"][0]), 3), np.rint(GREY / 257))
    assert chosen([opened(b"P5 32 16 4095\n" + VALUES[..., 0].astype(">u2").tobytes())]) == USUAL_TONES


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_strays_do_not_decide_the_white_level(bits):
    values = (VALUES[..., 0] * 2.0 ** (bits - 12)).astype(np.uint16)
    hot, dim = values.copy(), values // 8
    hot[3, 3], hot[:, 20], hot[8:, :8] = 60000, 50000, 65535
    images = [hot] * 10 + [dim] * 10 + [VALUES[..., 0] << 4] * (bits < 14)
    assert chosen(map(from_values, images)).white_level == 2**bits - 1


def test_a_small_bright_object_is_no_stray():
    sky = np.full((64, 64), 90, np.uint16)
    sky[5:7, 5:7] = 9000
    assert chosen([from_values(sky)]).white_level == 16383


def test_a_starting_model_keeps_the_tones_that_suit():
    own = Tones(5000, (0, 0, 255))
    assert chosen([from_values(VALUES), icon("white")], own) == chosen([], own) == own
    assert chosen([from_values(VALUES << 2), icon("blue")], own) == Tones(16383)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(
    ("colours", "grey"),
    [(["black", "red"], 255), (["white"], 128), (["white", "black", "blue"], 128), (["ivory", "gray"], 0)],
)
def test_the_background_hides_no_shape(colours, grey, mode):
    files = [saved(icon(colour).convert(mode)) for colour in colours]
    assert (tones := chosen(map(opened, files))).background == (grey,) * 3
    assert all(np.ptp(decode(opened(data), 1, tones=tones)) > 64 for data in files)


def test_digests_tell_apart_what_the_usual_tones_hide():
    faint = [from_values(VALUES[::step] // 64 + 32768) for step in (1, -1)]
    assert len({_seen(image)[1] for image in [*faint, icon("white"), icon("white", 9)]}) == 4
    assert _seen(opened(png(VALUES)))[1] == _seen(opened(tiff(VALUES)))[1]
    assert _seen(icon("red"))[1] == _digest(decode(icon("red"), 3))


def test_large_chunks_are_read_up_to_a_limit_that_is_ours_only_while_we_read(monkeypatch):
    (text := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", "x" * (2 << 20), zip=True)
    files = [saved(icon("red"), icc_profile=bytes(2 << 20)), saved(icon("red"), pnginfo=text)]
    before = PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY
    assert all(decode(opened(data), 3).getpixel((5, 9)) == (255, 0, 0) for data in files)
    monkeypatch.setattr(pixel_limit, "MOST_CHUNK_BYTES", 1 << 20)
    for data in files:
        with pytest.raises(OSError, match="above the limit of 1 MB"):
            opened(data)
    assert before == (PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)


@pytest.fixture
def mixed():
    random = np.random.RandomState(1)
    for name in ("deep", "icons"):
        Path("d", name).mkdir(parents=True)
    for number in range(5):
        Path(f"d/deep/{number}.png").write_bytes(png(random.randint(0, 1000, (16, 16, 3))))
        Image.fromarray(np.uint8(np.dstack([np.full((16, 16), 255), random.randint(0, 256, (16, 16))]))).save(
            f"d/icons/{number}.png"
        )
    return Path("d")


@pytest.mark.parametrize("crop", ["resized", "shifted", "center"])
def test_training_sees_the_chosen_tones_and_a_run_without_them_the_usual(mixed, crop):
    settings = TINY | {"augment.crop": crop, "data.val": 0, "data.background": 0, "data.cache": crop == "center"}
    assembly = assemble(load_recipe(mixed, settings))
    assembly.fill_caches()
    old = assemble_resolved(assembly.recipe.changed(data={"white_level": "auto", "background": "auto"}))
    old.fill_caches()
    deep, white = ([one.transform(one.splits.train.open(at))[0].mean() for one in (assembly, old)] for at in (0, 9))
    assert deep == [pytest.approx(125, abs=40), pytest.approx(1.5, abs=1)]
    assert white == [pytest.approx(128, abs=40), 255]
    assert [json.loads(one.metadata.model_dump_json())["version"] for one in (assembly, old)] == [3, 1]


def test_a_run_stores_its_tones_for_every_way_to_predict(mixed, messages, monkeypatch):
    assert not parfocal.check(mixed).has_failed
    parfocal.train(mixed, TINY | {"train.steps": 2, "train.stop_at": 1}, output="run")
    parfocal.train("run", resume=True)
    assert sum("1023 is white" in line and "[128, 128, 128]" in line for line in messages) == 1
    data = yaml.safe_load(Path("run/recipe.yaml").read_text())["data"]
    assert (data["white_level"], data["background"]) == (1023, [128] * 3)
    assert read_metadata(Path("run/model.safetensors")).preprocessing.tones == Tones(1023, (128,) * 3)

    values = VALUES // 4
    Path("colour.png").write_bytes(png(values))
    Image.fromarray(values[..., 0]).save("grey.png")
    paths, plain = ["colour.png", "grey.png", "d/icons/0.png"], np.uint8(np.rint(values / 1023 * 255))
    flat = Image.alpha_composite(Image.new("RGBA", (16, 16), (128,) * 3), Image.open(paths[2]).convert("RGBA"))
    arrays = [values, values[..., 0], np.asarray(Image.open(paths[2]).convert("RGBA"))]
    in_memory = parfocal.embed("run", [plain, plain[..., 0], flat, *map(Image.open, paths), *arrays]).embeddings
    expected = parfocal.embed("run", paths).embeddings
    np.testing.assert_allclose(in_memory, np.tile(expected, (3, 1)), atol=1e-5)

    parfocal.export("run", output="model.onnx")
    manual = (Path(__file__).parents[3] / "docs/export.md").read_text()
    Path("classify.py").write_text(re.findall(r"```python\n(# classify.py.*?)```", manual, re.DOTALL)[0])
    monkeypatch.setattr(sys, "argv", ["classify.py", "model.onnx"])
    monkeypatch.setattr(PngImagePlugin, "MAX_TEXT_CHUNK", PngImagePlugin.MAX_TEXT_CHUNK)
    script = runpy.run_path("classify.py")
    assert script["about"]["version"] == 3
    found = [script["session"].run(["embeddings"], {"images": script["prepare"](path)})[0][0] for path in paths[1:]]
    np.testing.assert_allclose(found, expected[1:], atol=1e-4)
