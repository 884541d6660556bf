"""Names tell which split is which. They never make something a split."""

import re
from functools import lru_cache

TRAINING_NAMES = ("train", "training", "images_background")
VALIDATION_NAMES = ("val", "valid", "validation", "images_evaluation")
TEST_NAMES = ("test", "testing")
SPLIT_NAMES = (*TRAINING_NAMES, *VALIDATION_NAMES, *TEST_NAMES)
ROLE_OF = (
    dict.fromkeys((*TRAINING_NAMES, "trainval"), "train")
    | dict.fromkeys((*VALIDATION_NAMES, "dev", "eval"), "val")
    | dict.fromkeys((*TEST_NAMES, "holdout"), "test")
)
_WORD = re.compile(rf"(?<![a-z])({'|'.join(sorted(ROLE_OF, key=len, reverse=True))})(?:set|data)?(?![a-z])")


def role_in(name: str) -> str | None:
    """`train`, `val` or `test`, as in `seg_train`, `TestSet` and `valid2`. None if it names none, or several."""
    roles = {ROLE_OF[word] for word in _WORD.findall(_words(name))}
    return "train" if roles == {"train", "val"} else roles.pop() if len(roles) == 1 else None


def mentions_validation(name: str) -> bool:
    """As `trainval` and `train_valid` do, and `festival` does not."""
    return any(word == "trainval" or ROLE_OF[word] == "val" for word in _WORD.findall(_words(name)))


def without_role(name: str) -> str:
    """What the names of one set's splits have in common."""
    return re.sub(r"[\W\d_]", "", _WORD.sub("", _words(name)))


def role_of_path(path: str) -> str | None:
    """That of its last part which has one."""
    return next(filter(None, map(role_in, reversed(path.split("/")))), None)


@lru_cache(4096)
def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
