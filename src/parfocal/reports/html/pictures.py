"""Images as a network sees them, small enough to lie inside the page."""

import base64
from collections.abc import Sequence
from io import BytesIO
from pathlib import PurePath

import numpy as np
from markupsafe import Markup
from PIL import Image
from torch import Tensor

from parfocal.core.contracts import Images
from parfocal.data.batches import EvaluationBatches
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.reports.html.markup import Content, tag

_LONGEST_SIDE = 176
_LONGEST_LOSSLESS = 48


def evaluation_view(images: Images, index: int, preprocessing: Preprocessing) -> Image.Image | None:
    """None if it cannot be read."""
    batch = EvaluationBatches(images, preprocessing, range(index, index + 1), 1)[0]
    return as_picture(batch.images[0][0], preprocessing) if len(batch) else None


def as_picture(pixels: Tensor, preprocessing: Preprocessing) -> Image.Image:
    """From uint8 (channels, height, width), in the network's order of channels."""
    values = np.ascontiguousarray(preprocessing.ordered(pixels.permute(1, 2, 0).numpy()))
    return Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)


def inline(picture: Image.Image | None, description: str, **attributes: object) -> Markup:
    if picture is None:
        return tag("small", "unreadable")
    (small := picture.copy()).thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    address = data_address(small, "png" if max(small.size) <= _LONGEST_LOSSLESS else "jpeg")
    return tag("img", src=address, alt=description, title=description, **attributes)


def data_address(picture: Image.Image, kind: str) -> str:
    picture.save(encoded := BytesIO(), kind, quality=82)
    return f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"


def captioned(images: Images, indices: Sequence[int], preprocessing: Preprocessing, *caption: Content) -> Markup:
    """Images side by side, over a caption that ends in their files."""
    shown = [inline(evaluation_view(images, index, preprocessing), images.name(index)) for index in indices]
    files = [tag("small", "/".join(PurePath(images.name(index)).parts[-2:])) for index in indices]
    return tag("figure", tag("div", shown), tag("figcaption", caption, files))


def cell(picture: Markup, caption: str = "", kind: str | None = None) -> Markup:
    return tag("figure", picture, tag("figcaption", caption, class_=kind, title=caption) if caption else None)


def sheet(rows: Sequence[Sequence[Markup]]) -> Markup:
    """Rows of equally many cells."""
    return tag("div", rows, class_="sheet", style=f"--columns:{len(rows[0])}")
