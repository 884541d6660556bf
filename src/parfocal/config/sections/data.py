"""The section `data`."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, ValidatorFunctionWrapHandler, field_validator

from parfocal.config.sections.fields import (
    Auto,
    Count,
    Natural,
    Positive,
    Probability,
    Section,
    Several,
    Share,
    Text,
    autos,
)

Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]
SYNTHETIC = "synthetic"
Byte = Annotated[int, Field(ge=0, le=255)]


def _text_encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError) as error:
        raise ValueError("name a text encoding, such as utf-8, cp1252 or gbk") from error
    return name


class Synthetic(Section):
    samples: Count = 1024
    """How many images `data.train: synthetic` has."""
    classes: Count = 10
    """How many classes they have."""


class Table(Section):
    image_column: Count | Text | None = None
    """The column with the images' paths or ids: its name, or its number from 1. Default: the one that does."""
    label_column: Several[Count | Text] = ()
    """Likewise the labels. Several columns each hold a label, or each are a class, with 1 or 0 for every image."""
    label_separator: Auto | Literal["semicolon", "bar", "comma", "space", "none"] = "auto"
    """What stands between the labels in one cell: `semicolon`, `bar`, `comma`, `space` or `none`."""
    sheet: Text | None = None
    """The sheet of a workbook. Default: the one that lists images."""
    missing: Auto | Several[Text] = "auto"
    """The words that stand for no label. `auto` is `NA`, `NaN`, `null` and their like; `[]` makes those classes."""

    @field_validator("sheet", mode="before")
    @classmethod
    def _from_year(cls, value: Any) -> Any:
        return str(value) if type(value) is int else value


class Data(Section):
    train: Text | None = None
    """A folder or an archive as it was downloaded; class folders; a list or a table; shards; an IDX or CIFAR folder; a
    RecordIO file; or `synthetic`."""
    val: Auto | Annotated[float, Field(ge=0, lt=1)] | Text | Annotated[dict[str, Text], Field(min_length=1)] = "auto"
    """A path; names mapped to paths (the first picks the best model); a fraction of `train` to hold out; 0 for none.
    `auto` is the validation split found with the training split, else 0.1, or 0 for DINO and with `evaluate.folds`."""
    test: bool | Text = "auto"
    """Images that are scored once, at the end, and choose nothing. `auto` is the data's own test split, if it has
    labels. `false` is none."""
    unlabelled: Text | None = None
    """More images, without labels, in any of the forms of `train`. A teacher labels them, and the network learns from
    both sets."""
    group: bool | Text = "auto"
    """What no split may part, beside copies and near-duplicates: a table's column, `folder`, or a regular expression
    whose match in the path names the group. `auto` takes what the data shows. `false` parts anything."""
    root: Text | None = None
    """The folder that the paths in lists and tables start from. Default: wherever they lead to images."""
    val_root: Text | None = None
    """The same for the lists in `val`. Default: `root`."""
    classes: Text | tuple[Text, ...] | None = None
    """Names for the labels: a list, or a file with one on each line. A table's numbers count from 0, and folders go in
    sorted order. Labels that are these names already stay as they are."""
    folder_order: Literal["numbers", "text"] = "numbers"
    """How numbered folders are sorted to get those names: as `numbers`, or as `text`, where 10 comes before 2."""
    discover: bool = True
    """Look inside a folder for splits and tables. Off, its subfolders are the classes, whatever they are called."""
    encoding: Annotated[str, AfterValidator(_text_encoding)] = "utf-8"
    """Of tables and lists that have no byte-order mark: any of Python's names, such as `cp1252` or `gbk`."""
    table: Table = Table()
    multi_label: Auto | bool = "auto"
    """Whether an image has any number of labels, and not exactly one. `auto`: if the training table shows so."""
    size: Auto | Count | tuple[Count, Count] = "auto"
    """The network's input: one side, or [height, width]. `auto`, here and below, is the model's own."""
    channels: Auto | Literal[1, 3] = "auto"
    """1 for grey, 3 for colour."""
    channel_order: Auto | Literal["rgb", "bgr"] = "auto"
    """The order in which the network gets the colours: `rgb` or `bgr`."""
    mean: Auto | Several[float] = "auto"
    """Subtracted from pixels scaled to 0..1. One number, or one per channel in the network's order."""
    std: Auto | Several[Positive] = "auto"
    """What they are then divided by."""
    interpolation: Auto | Interpolation = "auto"
    """The filter for every resize: `nearest`, or with antialiasing `bilinear`, `bicubic` or `lanczos`."""
    resize: Auto | Literal["shortest", "squash", "pad"] = "auto"
    """For evaluation: keep the aspect ratio and fit the `shortest` side; `squash` the whole image; or fit its longest
    side and `pad` with the mean. `auto` is the model's own, but `squash` for `shortest` unless the training images
    show that cropping is harmless."""
    crop_fraction: Auto | Share = "auto"
    """For evaluation: resize to `size` divided by this, then crop the centre. `auto` is likewise the model's own,
    else 1."""
    white_level: Auto | Annotated[int, Field(gt=0, le=65535)] = "auto"
    """The value in 16-bit images that becomes white, such as 4095 for 12-bit data. `auto`: from the training images."""
    background: Auto | Byte | tuple[Byte, Byte, Byte] = "auto"
    """What shows through transparency: a grey from 0 to 255, or [red, green, blue]. `auto` is white, unless that
    would hide shapes in the training images."""
    scaled_decode: bool = True
    """In training, decode a large JPEG at 1/2, 1/4 or 1/8 scale when the crop still has `size` pixels."""
    cache: bool | Count = False
    """Decode each image once, into a file that all workers share. A number is the shorter side that training images
    are kept at; `true` is the one that evaluation resizes to. Small crops then have less detail."""
    shuffle: bool = True
    """Off, every pass reads the training images in their own order."""
    balance: bool | Probability = False
    """Draw every class equally often. A number p draws a class of n images in proportion to n^(1 − p)."""
    max_unreadable: Probability = 0.05
    """Stop once more than this share of a set, and more than 5 of its images, could not be read. 0 allows none."""
    workers: Auto | Natural = "auto"
    """Loader processes for each training process. It never changes the result."""
    synthetic: Synthetic = Synthetic()

    @field_validator("val", mode="before")
    @classmethod
    def _from_quoted_fraction(cls, value: Any) -> Any:
        return float(value) if isinstance(value, str) and re.fullmatch(r"0|0?\.\d+", value) else value

    @field_validator("encoding", mode="before")
    @classmethod
    def _from_code_page(cls, value: Any) -> Any:
        return f"cp{value}" if type(value) is int else value

    @field_validator("test", "group", mode="wrap")
    @classmethod
    def _from_other_spellings(cls, value: Any, usual: ValidatorFunctionWrapHandler) -> Any:
        """0 is none, as in `val`, and another number is a column's."""
        value = usual(False if value in (None, 0) else str(value) if type(value) is int else value)
        return "auto" if value is True else value

    def uncropped(self, usual: str = "squash") -> dict[str, Any]:
        """The keys that are still `auto`, set so that evaluation sees the whole image. A crop that is set stays."""
        resize = "pad" if usual == "pad" else "squash"
        return autos(self, resize=resize, crop_fraction=1.0) if self.crop_fraction in ("auto", 1) else {}

    def root_for(self, where: str) -> str | None:
        scored = self.val.values() if isinstance(self.val, dict) else [self.val]
        return self.val_root if self.val_root and where != self.train and where in scored else self.root

    @property
    def places(self) -> list[str]:
        """What `train`, `val`, `test` and `unlabelled` name."""
        val = self.val.values() if isinstance(self.val, dict) else [self.val]
        named = [self.train, self.test, *val, self.unlabelled]
        return [place for place in named if isinstance(place, str)]
