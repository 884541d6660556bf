"""Every kind of image file gives the picture that was put into it."""

import io
import struct
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from parfocal.data.decode import decoder, pixel_limit
from parfocal.data.decode.decoder import decode, open_image
from parfocal.data.decode.orientation import upright_jpeg_size
from parfocal.data.decode.pixels import decode_pixels
from parfocal.data.readers import open_dataset

PICTURE = np.uint8([[[250, 9, 9], [9, 250, 9], [9, 9, 250]], [[9, 9, 9], [250, 250, 9], [128] * 3]])
PICTURE = PICTURE.repeat(16, 0).repeat(16, 1)
AS_STORED = {
    1: lambda pixels: pixels,
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: np.rot90,
    7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}


def saved(pixels, kind, mode="RGB", **options):
    file, image = io.BytesIO(), Image.fromarray(pixels).convert(mode)
    if kind == "HEIF":  # not through Pillow, which would register the reader too
        pillow_heif.encode("RGB", image.size, image.tobytes(), file, **options)
    else:
        image.save(file, kind, **options)
    return file.getvalue()


def decoded(data, channels=3):
    """As evaluation and prediction see it, which must be as training does."""
    pixels = np.asarray(decode(open_image(io.BytesIO(data)), channels))
    in_training = decode_pixels(open_image(io.BytesIO(data)), channels)
    np.testing.assert_allclose(in_training, np.atleast_3d(pixels).astype(int), atol=1)
    return pixels


def assert_is_the_picture(pixels):
    assert pixels.shape == PICTURE.shape
    assert np.abs(pixels.astype(int) - PICTURE)[8::16, 8::16].max() < 12


def png(width, height, depth, colour_type, row, key=None):
    chunks = [(b"IHDR", struct.pack(">IIBB3x", width, height, depth, colour_type))]
    chunks += [(b"tRNS", struct.pack(f">{len(key)}H", *key))] if key else []
    chunks += [(b"IDAT", zlib.compress(b"\0" + row)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data)) for name, data in chunks
    )


@pytest.mark.parametrize("name", ["a.JPG", "b.png", "c.Heic"])
@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        ("JPEG", "CMYK", {}),
        ("JPEG", "RGB", {"progressive": True}),
        ("GIF", "RGB", {"save_all": True, "append_images": [Image.new("RGB", (48, 32))]}),
        ("TIFF", "CMYK", {}),
        ("AVIF", "RGB", {}),
        ("HEIF", "RGB", {}),
        ("WEBP", "RGBA", {}),
        ("BMP", "RGB", {}),
    ],
)
def test_the_content_decides_the_format(kind, mode, options, name):
    Path("d/class").mkdir(parents=True)
    Path("d/class", name).write_bytes(data := saved(PICTURE, kind, mode, **options))
    with open_dataset(Path("d")).open(0) as image:
        assert np.array_equal(decode(image, 3), decoded(data))
    assert_is_the_picture(decoded(data))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF"])
def test_all_eight_orientations_come_out_upright_and_stay_so(kind):
    for orientation, store in AS_STORED.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        image = open_image(io.BytesIO(data := saved(store(PICTURE), kind, exif=exif.tobytes())))
        assert kind != "JPEG" or upright_jpeg_size(image) == (48, 32)
        assert_is_the_picture(decoded(data))
        assert_is_the_picture(np.asarray(decode(decode(image, 3), 3)))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_damaged_tags_do_not_cost_the_picture(kind):
    assert_is_the_picture(decoded(saved(PICTURE, kind, dpi=(72, 72), exif=b"Exif\0\0no tags at all")))
    turned, resolution_as_text = struct.pack("<HHII", 0x112, 3, 1, 6), struct.pack("<HHI4s", 0x11A, 2, 3, b"ab")
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + turned + resolution_as_text + bytes(4)
    assert_is_the_picture(decoded(saved(np.rot90(PICTURE), kind, exif=exif)))


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (png(2, 1, 1, 0, b"\x40"), [0, 255]),
        (png(2, 1, 2, 0, b"\x60", key=[1]), [255, 170]),
        (png(2, 1, 4, 0, b"\x34", key=[3]), [255, 68]),
        (png(2, 1, 16, 0, b"\x10\x00\x80\x80", key=[0x1000]), [255, 128]),
        (png(2, 1, 16, 2, b"\x10\x80" * 3 + b"\x80\x80" * 3, key=[0x1080] * 3), [255, 128]),
        (png(1, 1, 16, 4, b"\x00\x00\x33\x33"), [204]),
        (b"P5 2 1 4095\n\x08\x00\x0f\xff", [128, 255]),
    ],
    ids=["1 bit", "2 bits, key", "4 bits, key", "16 bits, key", "colour, key", "16 bits, alpha", "12 bits"],
)
def test_depths_are_scaled_and_transparency_is_white(data, expected):
    assert decoded(data, channels=1).tolist() == [expected]


def test_a_tiff_of_12_bits_or_of_lab_colours():
    tags = {256: 2, 257: 1, 258: 12, 262: 1, 273: 8, 279: 3}
    directory = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    assert decoded(b"II*\0\x0c\0\0\0\x80\x0f\xff\0\x06\0" + directory + bytes(4), 1).tolist() == [[128, 255]]
    assert abs(int(decoded(saved(PICTURE, "TIFF", "LAB"), 1)[-1, -1]) - 128) <= 1


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "it is empty"),
        (b"<html>404</html>", "it is not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n%%EndComments\n", "PostScript"),
        (png(16000, 16000, 8, 0, b""), "more than 250,000,000 pixels"),
        (png(2**31 - 1, 2**31 - 1, 8, 0, b""), "more than 250,000,000 pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_header_is_enough_for_a_refusal(data, message):
    with pytest.raises(OSError, match=message):
        open_image(io.BytesIO(data))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("users_limit", [None, 100])
def test_the_limit_is_ours_while_we_read_and_the_users_afterwards(users_limit, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", users_limit)
    photo, bomb = png(16320, 12240, 8, 0, b""), png(16000, 16000, 8, 0, b"")
    icon = struct.pack("<3H4B2H2I", 0, 1, 1, 16, 16, 0, 0, 1, 32, len(bomb), 22) + bomb  # states 16×16

    def read(_):
        assert open_image(io.BytesIO(photo)).size == (16320, 12240)
        assert_is_the_picture(decoded(saved(PICTURE, "TIFF")))
        for data in (bomb, icon):
            with pytest.raises(OSError, match="more than 250,000,000 pixels"):
                open_image(io.BytesIO(data))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(read, range(40)))
    assert users_limit == Image.MAX_IMAGE_PIXELS


def test_heic_has_the_same_limit_and_is_not_registered_with_pillow(monkeypatch):
    assert_is_the_picture(decoded(data := saved(PICTURE, "HEIF")))
    assert "HEIF" not in Image.ID
    with pytest.raises(OSError, match="its header is damaged"):
        decoded(data[:40])
    monkeypatch.setattr(pixel_limit, "MOST_PIXELS", 48 * 32 - 1)
    with pytest.raises(OSError, match="which is the limit"):
        decoded(data)


def test_heic_without_its_extra_names_the_command(monkeypatch, messages):
    data = saved(PICTURE, "HEIF")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.setattr(decoder, "_heif_reader", decoder._heif_reader.__wrapped__)
    with pytest.raises(OSError, match=r"pip install 'parfocal\[heic\]'"):
        decoded(data)
    assert "parfocal[heic]" in messages[0]
