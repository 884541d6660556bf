import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageOps

from parfocal.data.audit import near_duplicates as search
from parfocal.data.audit.components import components

from support.scenes import scene, shot


def groups_of(pictures, labels):
    thumbnails = np.stack([search.thumbnail(picture) for picture in pictures])
    return components(len(pictures), search.near_duplicates(thumbnails, np.array(labels))).tolist()


def noisy(picture, seed, deviation=8):
    pixels = np.asarray(picture, float)
    return Image.fromarray(
        (pixels + np.random.RandomState(seed).normal(0, deviation, pixels.shape)).clip(0, 255).astype("u1")
    )


@pytest.mark.parametrize(
    "alter",
    [
        lambda picture: shot(picture, 1),
        lambda picture: picture.resize((150, 90)),
        ImageOps.mirror,
        lambda picture: picture.transpose(Image.Transpose.ROTATE_90),
        lambda picture: Image.merge("RGB", picture.split()[::-1]),
        lambda picture: picture.convert("L").convert("RGB"),
        lambda picture: picture.rotate(3, Image.Resampling.BILINEAR).crop((2, 2, 62, 62)),
    ],
    ids=["shifted", "resized", "mirrored", "turned", "recoloured", "grey", "tilted"],
)
def test_an_altered_copy_joins_its_original_and_nothing_else(alter):
    originals = [scene(seed) for seed in range(24)]
    assert groups_of(originals + [alter(one) for one in originals[:6]], [0, 1, 2] * 10) == [*range(24), *range(6)]


def test_a_video_is_one_group_though_its_ends_share_nothing():
    wide = [Image.fromarray(np.hstack([scene(seed), scene(seed + 9), scene(seed + 18)])) for seed in range(6)]
    frames = [noisy(one.crop((left, 0, left + 64, 64)), left, 2) for one in wide for left in range(0, 120, 4)]
    assert groups_of(frames, np.arange(180) // 30 % 2) == (np.arange(180) // 30 * 30).tolist()


def test_copies_are_found_across_the_leaves_of_a_large_set(monkeypatch):
    monkeypatch.setattr(search, "_LEAF", 32)
    originals = [scene(seed, 32) for seed in range(100)]
    assert groups_of(originals + list(map(ImageOps.mirror, originals)), [0, 1] * 100) == [*range(100)] * 2


def part_on_a_rig(seed):
    """The same frame and bars in each image, and a faint grain of its own."""
    picture = Image.blend(Image.new("RGB", (64, 64), "grey"), scene(seed), 0.3)
    for place in range(0, 64, 12):
        ImageDraw.Draw(picture).line([(0, place), (63, place), (place, 0), (place, 63)], "black", 2)
    return picture


def shape_on_noise(seed):
    picture, (x, y) = Image.new("RGB", (64, 64), "grey"), np.random.RandomState(seed).randint(10, 30, 2)
    draw = ImageDraw.Draw(picture)
    (draw.ellipse if seed % 2 else draw.rectangle)((x, y, x + 24, y + 24), "white")
    return noisy(picture, seed, 12)


def weave(seed):
    (y, x), phases, pitch = np.mgrid[:64, :64], np.random.RandomState(seed).uniform(0, 6, 2), 0.4 + 0.3 * (seed % 2)
    pixels = 128 + 50 * np.sin(x * pitch + phases[0]) * np.sin(y * pitch * 0.7 + phases[1])
    return noisy(Image.fromarray(pixels.astype("u1")).convert("RGB"), seed, 12)


@pytest.mark.parametrize("make", [part_on_a_rig, shape_on_noise, weave])
def test_a_uniform_domain_is_not_lumped(make):
    assert len(set(groups_of(list(map(make, range(60))), [0, 1] * 30))) >= 58


@given(st.lists(st.tuples(st.integers(0, 11), st.integers(0, 11)), max_size=14))
def test_components_agree_with_the_transitive_closure(pairs):
    reach = np.eye(12, dtype=int)
    for first, second in pairs:
        reach[first, second] = reach[second, first] = 1
    expected = (np.linalg.matrix_power(reach, 12) > 0).argmax(1)
    assert components(12, np.array(pairs, np.int64).reshape(-1, 2)).tolist() == expected.tolist()
