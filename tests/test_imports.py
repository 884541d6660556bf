"""Importing Parfocal leaves a user's process as it was."""

import subprocess
import sys

from support import PROJECT, child_environment

SCRIPT = """
import ast, importlib, logging, multiprocessing, os, random, signal, sys, threading, warnings
from pathlib import Path

source = Path(sys.argv[1])
files = sorted(source.glob("parfocal/**/[!_]*.py")) + sorted(source.glob("parfocal/**/__init__.py"))
# What other packages do as they are imported is not ours to prevent.
for statement in (node for file in files for node in ast.parse(file.read_bytes()).body):
    if isinstance(statement, ast.Import | ast.ImportFrom) and "parfocal" not in (line := ast.unparse(statement)):
        exec(line, {})

import cv2, numpy, torch
from PIL import Image, ImageFile

def state():
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    return {
        "environment": (dict(os.environ), os.getcwd(), list(sys.path), list(sys.meta_path)),
        "warnings": (list(warnings.filters), warnings.showwarning),
        "loggers": {
            one.name: (one.level, list(one.handlers), list(one.filters), one.propagate)
            for one in loggers
            if isinstance(one, logging.Logger) and one.name != "parfocal"
            and (one.level or one.handlers or one.filters or not one.propagate)
        },
        "hooks": (sys.excepthook, sys.stdout, sys.stderr, sys.getrecursionlimit()),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "threads": (threading.active_count(), cv2.getNumThreads(), torch.get_num_threads()),
        "processes": (multiprocessing.get_start_method(allow_none=True), torch.multiprocessing.get_sharing_strategy()),
        "seeds": (random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "Pillow": (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, list(Image.ID)),
        "NumPy": (numpy.geterr(), numpy.get_printoptions()),
        "PyTorch": (
            torch.get_default_dtype(), torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled(),
            torch.get_float32_matmul_precision(), torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32,
            torch.backends.mkldnn.enabled, torch.cuda.is_initialized(), set(torch.serialization.get_safe_globals()),
        ),
    }

cv2.setNumThreads(3)  # so that a change shows on a machine with one core too
torch.set_num_threads(3)
before = state()
for file in files:
    importlib.import_module(".".join(file.relative_to(source).with_suffix("").parts).removesuffix(".__init__"))
print("changed:", [name for name, value in state().items() if value != before[name]], len(files) > 100)
"""


def test_importing_every_module_changes_nothing_global():
    command = [sys.executable, "-c", SCRIPT, PROJECT / "src"]
    result = subprocess.run(command, env=child_environment(), capture_output=True, text=True)
    assert result.stdout == "changed: [] True\n", result.stderr
