"""Where the images are, and what their classes are called."""

from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from PIL import Image

from parfocal.core.errors import BadInputError
from parfocal.data.readers.folders import image_files
from parfocal.importers.ledger import Table
from parfocal.importers.translation import Translation
from parfocal.importers.unknowns import Unknown

WHOLE_SETS = {"CIFAR10": (3, 32), "CIFAR100": (3, 32), "MNIST": (1, 28), "FashionMNIST": (1, 28)}
"""With their channels and side."""
_JSON_SETS = ("MultiLabelDataset", "BaseDataset")
_KNOWN_SETS = (*WHOLE_SETS, *_JSON_SETS, "ImageNet", "ImageNet21k", "CustomDataset")


def unwrapped(train: Table, val: Table, recipe: Translation) -> tuple[Table, Table]:
    """The sets inside any wrappers, which have the pipelines."""
    while "dataset" in train:
        match train.get("type"):
            case "ClassBalancedDataset":
                reason = "Classes are drawn by the square root of their size, in epochs of the usual length."
                train.approximate("oversample_thr", reason)
                recipe["data.balance"] = 0.5
            case "RepeatDataset":
                recipe.passes *= train["times"]
            case "KFoldDataset":
                train.implied()
                train.approximate(
                    "fold", "As large a share is held out, but it is Parfocal's draw, with groups kept whole."
                )
                recipe["data.val"] = 1 / train["num_splits"]
            case kind:
                train.object_to("type", f"Parfocal lacks the wrapper {kind}.")
                train.implied()
        train.implied("lazy_init")
        train = train.table("dataset")
    while "dataset" in val:  # each of its images is scored once
        val.implied()
        val = val.table("dataset")
    return train, val


def translate_sources(train: Table, val: Table, recipe: Translation) -> None:
    held_out = recipe["data.val"]
    if "data.train" in recipe.given:
        train.ledger.skipped += [one.name_of(key) for one in (train, val) for key in one.values if key != "pipeline"]
    for split, dataset in (("train", train), ("val", val)):
        dataset.implied("test_mode", "download", "pipeline", "lazy_init", "serialize_data", "max_refetch")
        if "type" in dataset:
            with dataset.part():
                _source(dataset, split, recipe)
    if "type" not in train:
        return
    roots = {recipe.path(one["data_root"]) for one in (train, val) if "data_root" in one and one.is_known("data_root")}
    if train.values["type"] in WHOLE_SETS and recipe["data.val"] == recipe["data.train"]:
        recipe["data.val"] = None
    elif len(roots) == 1 and _is_imagenets(train, "train") and _is_imagenets(val, "val"):
        # Parfocal finds the same there, and the recipe need not know whether the lists exist.
        recipe.set("data", train=roots.pop(), val=None, root=None, val_root=None, discover=None)
    elif held_out or recipe["data.val"] is None:
        recipe.set("data", val=held_out or 0, val_root=None)


def image_size(dataset: Table, recipe: Translation) -> tuple[int, int] | None:
    """(height, width) of the first image, if the data is at hand."""
    if (kind := dataset.values.get("type")) in WHOLE_SETS:
        return WHOLE_SETS[kind][1], WHOLE_SETS[kind][1]
    with suppress(BadInputError, OSError, StopIteration):
        folder = Path(recipe.given.get("data.train") or recipe["data.root"] or recipe["data.train"] or "-")
        with Image.open(folder / next(image_files(folder))) as image:
            return image.height, image.width
    return None


def _source(dataset: Table, split: str, recipe: Translation) -> None:
    if ((kind := dataset["type"]) in dataset.ledger.defaults and kind not in _KNOWN_SETS) or kind == "ConcatDataset":
        dataset.refuse("type", f"Parfocal lacks {kind}. Name the images as a folder or a table in data.{split}.")
    if kind not in _KNOWN_SETS:
        dataset.approximate("type", f"{kind} is your own, and is read as a CustomDataset. None of its code is run.")
    if not dataset.get("with_label", True):
        dataset.refuse("with_label", "without labels there is nothing to learn or to score.")
    if not dataset.is_default("extensions"):
        dataset.approximate("extensions", "Parfocal reads all the image files that it knows.")
    root, prefix, listed = (dataset.get(key, "") for key in ("data_root", "data_prefix", "ann_file"))
    prefix = prefix.get("img_path", "") if isinstance(prefix, dict) else prefix
    if (named := dataset.get("split", "")) and kind == "CustomDataset":  # left over from a base for ImageNet
        prefix = prefix or named
    elif named and kind not in WHOLE_SETS:
        has_list = Path(recipe.path(_joined(root, f"meta/{named}.txt"))).exists()
        prefix, listed = prefix or named, listed or f"meta/{named}.txt" * has_list
    if kind in WHOLE_SETS:
        recipe.source(split, root or prefix)
    elif listed:
        recipe.source(split, _joined(root, listed), _joined(root, prefix))
    else:
        recipe.source(split, _joined(root, prefix))
        recipe["data.discover"] = False
    if kind in _JSON_SETS:
        recipe.set("data.table", image_column="img_path", label_column="gt_label")
    classes = _classes(dataset, recipe) or (recipe[f"data.{split}"] if kind in _JSON_SETS else None)
    if classes and not listed and kind not in WHOLE_SETS:
        recipe["data.folder_order"] = "text"
    recipe["data.classes"] = recipe["data.classes"] or classes


def _classes(dataset: Table, recipe: Translation) -> Any:
    dataset.implied("classes", "metainfo")
    about = dataset.values.get("metainfo")
    classes = about.get("classes", dataset.values.get("classes")) if isinstance(about, dict) else about
    classes = dataset.values.get("classes") if classes is None else classes
    if any(isinstance(one, Unknown) for one in (classes if isinstance(classes, list | tuple) else [classes])):
        dataset.approximate(
            "metainfo" if "metainfo" in dataset else "classes", "The classes come from the data instead."
        )
        return None
    if isinstance(classes, str):
        return recipe.path(classes)
    return classes and list(map(str, classes))


def _is_imagenets(dataset: Table, split: str) -> bool:
    """Its `meta/SPLIT.txt` if there is one, and else its folders."""
    given = {
        key: dataset.values.get(key) for key in ("type", "split", "data_prefix", "ann_file") if dataset.is_known(key)
    }
    is_usual = given.get("data_prefix") in (None, "", split) and given.get("ann_file") in (
        None,
        "",
        f"meta/{split}.txt",
    )
    return given.get("split") == split and given.get("type") != "CustomDataset" and is_usual


def _joined(root: str, path: str) -> str:
    is_whole = PureWindowsPath(path).is_absolute()
    return path if is_whole else str(PurePosixPath(root.replace("\\", "/"), path.replace("\\", "/")))
