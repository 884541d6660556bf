"""A grid of positions that is not square keeps its rows and columns."""

from pathlib import Path

import pytest
import timm
import torch
from torch.nn import functional

from parfocal import BadInputError
from parfocal.models.weights.state_dict import load_weights


def vit(grid, **options):
    size = [4 * side for side in grid]
    shape = {"patch_size": 4, "embed_dim": 8, "depth": 1, "num_heads": 1}
    return timm.create_model("vit_tiny_patch16_224", img_size=size, **shape, **options)


@pytest.mark.parametrize(
    ("old", "new", "is_stated"),
    [
        ((4, 2), (8, 4), False),
        ((4, 2), (4, 4), True),
        ((4, 2), (2, 4), True),
        ((8, 2), (3, 3), True),
        ((4, 4), (8, 2), True),
    ],
)
def test_rows_stay_rows(old, new, is_stated):
    torch.save((theirs := vit(old)).state_dict(), "w.pth")
    size = theirs.patch_embed.img_size if is_stated else None
    load_weights(ours := vit(new, in_chans=1), Path("w.pth"), ["head"], "w", keep_head=False, trained_size=size)
    grid = functional.interpolate(theirs.pos_embed[:, 1:].mT.unflatten(2, old), new, mode="bicubic", antialias=True)
    torch.testing.assert_close(ours.pos_embed, torch.cat([theirs.pos_embed[:, :1], grid.flatten(2).mT], 1))


def test_a_grid_that_cannot_be_told_is_not_guessed():
    torch.save(vit((4, 2)).state_dict(), "w.pth")
    with pytest.raises(BadInputError, match=r"what grid of patches.*data\.size"):
        load_weights(vit((4, 4)), Path("w.pth"), ["head"], "w", keep_head=False)


def test_dinov2s_teacher_is_read_from_its_chunks():
    theirs = vit((2, 2)).state_dict()
    chunked = {f"backbone.{name.replace('blocks.', 'blocks.0.')}": tensor for name, tensor in theirs.items()}
    torch.save({"teacher": chunked}, "w.pth")
    load_weights(ours := vit((2, 2)), Path("w.pth"), ["head"], "w", keep_head=True)
    torch.testing.assert_close(ours.state_dict(), theirs)
