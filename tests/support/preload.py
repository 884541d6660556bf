"""What the fork server imports, so that none of its children has to."""

import gc

import pytest  # noqa: F401 (each child runs the imports of the main script)
import torch._dynamo  # noqa: F401 (an optimizer imports it on first use)

import parfocal
import parfocal.training.trackers.events

import support.faults
import support.ranks  # noqa: F401

for name in ("align", "embed", "train"):
    getattr(parfocal, name)
gc.freeze()  # or each child's collector would visit, and so copy, every page
