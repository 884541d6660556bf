"""Data sets, pipelines and normalisation."""

from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any

from parfocal.importers.ledger import Table
from parfocal.importers.translation import NOT_ANTIALIASED, Translation, side_or_pair

_PACKAGING = (
    "LoadImageFromFile",
    "PackInputs",
    "PackClsInputs",
    "ImageToTensor",
    "ToTensor",
    "Collect",
    "ToHalf",
    "PILToNumpy",
    "NumpyToPIL",
    "ToPIL",
    "ToNumpy",
)
_FILTERS = {name: name for name in ("nearest", "bilinear", "bicubic", "lanczos")} | {2: "bilinear", 3: "bicubic"}
_WHOLE_SETS = {"CIFAR10": 3, "CIFAR100": 3, "MNIST": 1, "FashionMNIST": 1}
_FOLDER_SETS = ("ImageNet", "ImageNet21k", "CustomDataset")
_IMAGENET_EIGENVALUE = 55.4625


def translate_images(train: Table, val: Table, preprocessor: Table, backbone: Table, recipe: Translation) -> None:
    """`train` and `val` are the data sets, each with its pipeline."""
    if train.get("type") == "ClassBalancedDataset":
        train.approximate(
            "oversample_thr", "Classes are drawn by the square root of their size, in epochs of the usual length."
        )
        train, recipe["data.balance"] = train.table("dataset"), 0.5
    is_stored_as_rgb = train.get("type") in _WHOLE_SETS
    size = backbone.get("img_size", 32 if is_stored_as_rgb else 224)
    recipe.set(
        "data",
        size=size if isinstance(size, int) else side_or_pair(*size),
        crop_fraction=1.0,
        resize="squash",
        interpolation="bilinear",
    )
    recipe.set("augment", crop="center", flip=0.0)
    recipe["data.channels"] = 1 if 1 in (_WHOLE_SETS.get(train.get("type")), backbone.get("in_channels")) else None
    _sources(train, val, recipe)
    evaluation = _Pipeline(recipe, is_stored_as_rgb)
    if preprocessor:
        preprocessor.implied("num_classes", "to_onehot", "type")
        evaluation.normalize(preprocessor)
    evaluation.follow(val, _EVALUATION)
    training = _Pipeline(recipe, is_stored_as_rgb)
    training.follow(train, _TRAINING)
    if recipe["data.mean"] is None:
        train.refuse("pipeline", "nothing normalises the images. Add a data_preprocessor with mean and std.")
    for key, value in (("size", training.size), ("interpolation", training.filter)):
        if getattr(evaluation, key.replace("interpolation", "filter")) is None and value is not None:
            recipe[f"data.{key}"] = value
        elif value != recipe[f"data.{key}"]:
            recipe[f"augment.{key}"] = value


def _sources(train: Table, val: Table, recipe: Translation) -> None:
    places = []
    for dataset in (train, val):
        dataset.implied("test_mode", "download")
        if "type" not in dataset:
            continue
        is_whole = dataset.choice("type", dict.fromkeys(_WHOLE_SETS, True) | dict.fromkeys(_FOLDER_SETS, False))
        root, prefix, listed = (dataset.get(key, "") for key in ("data_root", "data_prefix", "ann_file"))
        prefix = prefix.get("img_path", "") if isinstance(prefix, dict) else prefix
        dataset.ignore("classes", "metainfo", reason="The classes are named as the data names them.")
        prefix = prefix or ("" if is_whole else dataset.get("split", ""))
        dataset.implied("split")
        is_standard = is_whole or (prefix in ("train", "val") and listed in ("", f"meta/{prefix}.txt"))
        places.append(
            recipe.path(str(PurePosixPath(root or prefix) if is_standard else PurePosixPath(root, listed or prefix)))
        )
        if (
            listed
            and not is_standard
            and PurePosixPath(root, prefix) != PurePosixPath(root, PurePosixPath(listed).stem)
        ):
            if recipe["data.root"] not in (None, folder := recipe.path(str(PurePosixPath(root, prefix)))):
                dataset.refuse(
                    "data_prefix", "Parfocal's lists start from one folder. Use class folders, or meta/SPLIT.txt."
                )
            recipe["data.root"] = folder
    if places:
        recipe.set("data", train=places[0], val=0 if len(places) < 2 else None if places[0] == places[1] else places[1])


class _Pipeline:
    def __init__(self, recipe: Translation, is_stored_as_rgb: bool) -> None:
        self.recipe, self._is_stored_as_rgb = recipe, is_stored_as_rgb
        self._is_training = False
        self.size: Any = None
        self.filter: str | None = None
        self._resized_to: int | None = None

    def follow(self, dataset: Table, known: dict[str, Callable[["_Pipeline", Table], None]]) -> None:
        self._is_training = known is _TRAINING
        for step in dataset.tables("pipeline"):
            if step["type"] in _PACKAGING:
                if step.get("color_type") == "grayscale":
                    self.recipe["data.channels"] = 1
                step.implied()
            else:
                step.choice("type", known)(self, step)
        if known is _EVALUATION and self.size is not None:
            self.recipe.set("data", size=self.size, interpolation=self.filter or "bilinear")

    def normalize(self, step: Table) -> None:
        self.recipe.normalise(step.get("mean", [0.0]), step.get("std", [1.0]), white=255)
        self.recipe["data.channel_order"] = (
            None if step.get("to_rgb", step.get("type") == "Normalize") or self._is_stored_as_rgb else "bgr"
        )

    def resize(self, step: Table) -> None:
        size = step.get("scale") or step["size"]
        sides = [size] * 2 if isinstance(size, int) else list(size)
        self._set_filter(step)
        step.expect(edge="short", adaptive_side="short")
        by_short_side = step["type"] == "ResizeEdge" or -1 in sides
        if -1 in sides:
            step.approximate(
                "scale" if "scale" in step else "size",
                "Current MMCV refuses -1. It is taken as the short edge, as it was meant.",
            )
        if step.get("keep_ratio") and not by_short_side:
            step.refuse("keep_ratio", "Parfocal fits the short edge, or squashes. Use ResizeEdge.")
        self._resized_to = max(sides) if by_short_side else min(sides)
        self.size = self._resized_to if by_short_side else side_or_pair(*(sides[::-1] if "scale" in step else sides))
        self._fit(step, resize="shortest" if by_short_side else "squash")

    def center_crop(self, step: Table) -> None:
        self._crop_to(step["crop_size"])
        if self._resized_to is None:
            step.approximate("type", "Images are first resized to the crop's size.")
        self._fit(step, crop_fraction=min(1.0, self.size / (self._resized_to or self.size)))

    def efficientnet_center_crop(self, step: Table) -> None:
        self._crop_to(step["crop_size"])
        self._set_filter(step, "bicubic")
        self._fit(step, resize="shortest", crop_fraction=self.size / (self.size + step.get("crop_padding", 32)))

    def resized_crop(self, step: Table) -> None:
        is_legacy = "size" in step
        self._crop_to(step["size" if is_legacy else "scale"])
        self._set_filter(step, "bicubic" if step["type"] == "EfficientNetRandomCrop" else "bilinear")
        area = step.get("scale" if is_legacy else "crop_ratio_range", (0.08, 1.0))
        ratio = step.get("ratio" if is_legacy else "aspect_ratio_range")
        self.recipe.set("augment", crop="resized", crop_area=list(area), crop_ratio=ratio and list(ratio))
        if step["type"] != "RandomResizedCrop":
            step.implied("crop_padding", "min_covered")
            step.approximate("type", "It is the usual random resized crop, whose areas are drawn a little differently.")

    def random_crop(self, step: Table) -> None:
        self._crop_to(step.get("crop_size") or step["size"])
        self.recipe.set("augment", crop="shifted" if self._resized_to else "padded", padding=step.get("padding", 0))

    def flip(self, step: Table) -> None:
        key = step.choice("direction", {"horizontal": "flip", "vertical": "vertical_flip"}, "horizontal")
        self.recipe[f"augment.{key}"] = step.get("prob", step.get("flip_prob", step.get("p", 0.5)))

    def jitter(self, step: Table) -> None:
        self.recipe.set(
            "augment.color_jitter", **{key: step.get(key) for key in ("brightness", "contrast", "saturation", "hue")}
        )

    def lighting(self, step: Table) -> None:
        step.implied("eigvec", "to_rgb")
        self.recipe["augment.lighting"] = round(step.get("alphastd", 0.1) * step["eigval"][0] / _IMAGENET_EIGENVALUE, 6)

    def rand_augment(self, step: Table) -> None:
        level = step["magnitude_level"] * 10 / step.get("total_level", 10)
        spread = step.get("magnitude_std", 0)
        self.recipe["augment.policy"] = (
            f"rand-m{round(level)}-n{step['num_policies']}" + f"-mstd{spread}" * bool(spread) + "-inc1"
        )
        step.implied("hparams")
        kind = "this list" if step["policies"] != "timm_increasing" else "MMPretrain's copy of them"
        step.approximate(
            "policies",
            f"timm's increasing operations take the place of {kind}, at a whole level, filling with the mean.",
        )

    def auto_augment(self, step: Table) -> None:
        step.expect(policies="imagenet")
        step.implied("hparams")
        step.approximate("type", "It is timm's version of this policy.")
        self.recipe["augment.policy"] = "autoaugment"

    def trivial_augment(self, step: Table) -> None:
        step.expect(num_magnitude_bins=31)
        step.ignore("interpolation", "fill", reason="It is bilinear, and fills with the mean.")
        self.recipe["augment.policy"] = "trivialaugment"

    def erase(self, step: Table) -> None:
        area = [step.get("min_area_ratio", 0.02), step.get("max_area_ratio", 0.4)]
        fill = step.choice("mode", {"const": "mean", "rand": "noise"}, "const")
        self.recipe.set("augment.erase", probability=step.get("erase_prob", 0.5), area=area, fill=fill)
        step.implied("fill_std")
        step.approximate(
            "fill_color", "The fill follows data.mean and data.std, and a box that does not fit is drawn again."
        )

    def _fit(self, step: Table, **keys: object) -> None:
        for key, value in keys.items():
            self.recipe.fit(step, key, value, is_training=self._is_training)

    def _crop_to(self, size: Any) -> None:
        self.size = size if isinstance(size, int) else side_or_pair(*size)

    def _set_filter(self, step: Table, default: str = "bilinear") -> None:
        self.filter = step.choice("interpolation", _FILTERS, default)
        if step.get("backend", "pillow" if step["type"].startswith("MAE") else "cv2") == "cv2":
            step.approximate("backend", NOT_ANTIALIASED)


_EVALUATION: dict[str, Callable[[_Pipeline, Table], None]] = {
    "Normalize": _Pipeline.normalize,
    "Resize": _Pipeline.resize,
    "ResizeEdge": _Pipeline.resize,
    "CenterCrop": _Pipeline.center_crop,
    "EfficientNetCenterCrop": _Pipeline.efficientnet_center_crop,
}
_TRAINING = _EVALUATION | {
    **dict.fromkeys(["RandomResizedCrop", "MAERandomResizedCrop", "EfficientNetRandomCrop"], _Pipeline.resized_crop),
    **dict.fromkeys(["RandomFlip", "torchvision/RandomHorizontalFlip"], _Pipeline.flip),
    "RandomCrop": _Pipeline.random_crop,
    "ColorJitter": _Pipeline.jitter,
    "Lighting": _Pipeline.lighting,
    "RandAugment": _Pipeline.rand_augment,
    "AutoAugment": _Pipeline.auto_augment,
    "torchvision/TrivialAugmentWide": _Pipeline.trivial_augment,
    "RandomErasing": _Pipeline.erase,
}
