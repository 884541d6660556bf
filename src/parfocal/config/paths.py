"""The recipe keys that hold paths."""

ROOT_KEYS = {"data.root": None, "dino.knn.gallery": "dino", "recognize.verification.root": "recognize"}
"""Paths that go with one data set, each with the only task that has it, if there is one."""

DATA_KEYS = ("data.train", "data.val", "data.test", *ROOT_KEYS)
PATH_KEYS = (*DATA_KEYS, "model.pretrained", "classify.distill")
