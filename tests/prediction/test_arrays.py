"""`predict` and `embed` on images in memory."""

import numpy as np
import pytest
import torch
from PIL import Image

import parfocal
from parfocal import BadInputError
from parfocal.prediction.arrays import as_batch


def test_an_array_gives_what_its_file_gives(run):
    colour = np.random.RandomState(0).randint(256, size=(20, 24, 3)).astype(np.uint8)
    first, grey = colour.transpose(2, 0, 1), colour[..., 0].copy()
    Image.fromarray(colour).save("colour.png")
    Image.fromarray(grey).save("grey.png")
    of_colour, of_grey = parfocal.embed(run.run, ["colour.png", "grey.png"]).embeddings
    for images, expected in [
        (colour, [of_colour]),
        (torch.from_numpy(first) / 255, [of_colour]),
        (torch.from_numpy(colour), [of_colour]),
        (np.stack([colour] * 3), [of_colour] * 3),
        (np.stack([first] * 2), [of_colour] * 2),
        (grey, [of_grey]),
        (torch.from_numpy(grey)[None], [of_grey]),
        (np.stack([grey] * 5), [of_grey] * 5),
        (np.stack([grey] * 3)[:, None], [of_grey] * 3),
        (np.array(["grey.png"]), [of_grey]),
    ]:
        np.testing.assert_allclose(parfocal.embed(run.run, images).embeddings, np.stack(expected), atol=1e-5)
    assert len(parfocal.predict(run.run, colour).predictions) == 1


@pytest.mark.parametrize(
    ("pixels", "channels", "cause"),
    [
        (np.zeros((3, 20, 24)), 3, "one colour image or 3 grey ones"),
        (torch.zeros(3, 20, 24), 1, "one colour image or 3 grey ones"),
        (np.zeros((20, 24, 2)), 3, "2 channels"),
        (np.zeros((64, 64, 13)), 3, "13 channels"),
        (np.zeros(20), 3, "neither"),
        (np.zeros((0, 20, 24, 3)), 3, "neither"),
    ],
)
def test_a_shape_that_says_too_little_is_refused(pixels, channels, cause):
    with pytest.raises(BadInputError, match=cause):
        as_batch(pixels, channels)
