"""The recipe keys that hold paths."""

from parfocal.config.recipe import recipe_class


def root_keys(task: str | None) -> tuple[str, ...]:
    """Those that go with one data set, beside its splits."""
    return "data.root", "data.val_root", *(recipe_class(task).DATA_ROOTS if task else ())


def data_keys(task: str | None) -> tuple[str, ...]:
    return "data.train", "data.val", "data.test", "data.unlabelled", *root_keys(task)


def path_keys(task: str | None) -> tuple[str, ...]:
    models = (
        "model.pretrained",
        "unlabelled.teacher.model.pretrained",
        *(recipe_class(task).MODEL_PATHS if task else ()),
    )
    return *data_keys(task), "data.classes", *models
