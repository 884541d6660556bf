"""All that needs a GPU, in ten minutes, on a machine that has PyTorch and no network.

    python tools/gpu_check.py bundle [--python 3.12]     where there is a network
    python tools/gpu_check.py run [--rehearse]           on that machine

The machine must have what is too large to travel: `ON_THE_MACHINE`. `--rehearse` lets the CPU stand in for the GPUs.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import time
import tomllib
from pathlib import Path

PROJECT = Path(__file__).parents[1]
BUNDLE = PROJECT / ".gpu-bundle"
MOST_BYTES = 64 << 20
"""Of the wheels and the checkout together."""
ON_THE_MACHINE = {"torch", "torchvision", "numpy", "pillow", "opencv-python-headless", "onnx", "onnxruntime"}
WITHOUT_THEIR_NEEDS = {"timm", "onnxscript", "onnx-ir", "ml-dtypes", "simplejpeg", "tensorboard"}
"""They would bring those along."""
UNDECLARED = ("onnx-ir", "ml-dtypes<0.6", "absl-py", "pytest", "pytest-xdist", "hypothesis")
"""The small needs of those, and the tests'. Later ml-dtypes need NumPy 2."""
PLATFORMS = [f"manylinux{version}_x86_64" for version in ("_2_28", "_2_27", "_2_17", "2014")]
PARTS = {
    "doctor": (150, ["-m", "parfocal", "doctor"]),
    "tests": (240, ["-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "6", "tests/execution/test_gpu.py"]),
    "speed": (130, ["benchmarks/gpu_layouts.py", "resnet50"]),
    "memory": (70, ["benchmarks/layout_memory.py", "--device", "cuda"]),
}
"""Each with its seconds, so that one that hangs leaves the others theirs."""


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


def bundle(options):
    declared = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["dependencies"]
    needs = {re.match(r"[\w.-]+", one)[0]: one for one in (*declared, *UNDECLARED)}
    shutil.rmtree(BUNDLE, ignore_errors=True)
    download = ["download", "--only-binary=:all:", "--python-version", options.python, "--dest", BUNDLE]
    download += [f"--platform={platform}" for platform in PLATFORMS]
    pip(*download, *(one for name, one in needs.items() if name not in ON_THE_MACHINE | WITHOUT_THEIR_NEEDS))
    pip(*download, "--no-deps", *(needs[name] for name in WITHOUT_THEIR_NEEDS))
    tracked = subprocess.check_output(["git", "ls-files", "-z"], cwd=PROJECT, text=True).split("\0")[:-1]
    size = sum(path.stat().st_size for path in (*BUNDLE.iterdir(), *(PROJECT / name for name in tracked)))
    print(f"{BUNDLE.name} and the checkout take {size / 2**20:.1f} MiB.")
    return size > MOST_BYTES


def run(options):
    if not (wheels := sorted(BUNDLE.glob("*.whl"))):
        sys.exit(f"{BUNDLE} has no wheels. Make them with `make gpu-bundle`, and copy that folder with the checkout.")
    if not (site := BUNDLE / "site").exists():
        pip("install", "--no-index", "--no-deps", "--no-compile", "--target", site, *wheels)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (PROJECT / "src", site))), "HF_HUB_OFFLINE": "1"}
    if options.rehearse:
        environment["PARFOCAL_REHEARSAL"] = "1"
    elif subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode:
        sys.exit("PyTorch finds no CUDA device. To try all else, use `make gpu-check REHEARSE=1`.")
    outcomes = {}
    for name, (seconds, command) in PARTS.items():
        print(f"\n## {name}\n", flush=True)
        start = time.monotonic()
        try:
            code = subprocess.run([sys.executable, *command], cwd=PROJECT, env=environment, timeout=seconds).returncode
            outcomes[name] = f"{'FAILED' if code else 'passed'} in {time.monotonic() - start:.0f} s"
        except subprocess.TimeoutExpired:
            outcomes[name] = f"FAILED to end in {seconds} s"
    print("", *(f"{name}: {outcome}" for name, outcome in outcomes.items()), sep="\n")
    return any("FAILED" in outcome for outcome in outcomes.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["bundle", "run"])
    parser.add_argument("--python", default="3.12", help="The version on the GPU's machine.")
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    sys.exit({"bundle": bundle, "run": run}[arguments.action](arguments))
