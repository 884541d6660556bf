"""`parfocal train` with no settings, beside an earlier release: the test score, and the time to the command's end.

    python benchmarks/defaults.py TRAIN=TEST [TRAIN=TEST ...] [--earlier SOURCE] [--seeds 3] [--set KEY=VALUE ...]

SOURCE is the src folder of the earlier release. Neither side is timed on the test images.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from measuring import measured


def scored(train, test, seed, source, settings):
    environment = {"PYTHONPATH": str(source)} if source else {}
    with tempfile.TemporaryDirectory() as folder:
        run = ["train", train, f"seed={seed}", *settings, "-o", f"{folder}/run"]
        seconds = measured(["-m", "parfocal", *run], **environment).seconds
        said = measured(["-m", "parfocal", "eval", f"{folder}/run", test, "--json"], **environment).said
    metrics = json.loads(said[-1][1])["metrics"]
    return metrics.get("top1", metrics.get("r2")), seconds


def main(sets, earlier, seeds, settings):
    print("| Data | Test score | Seconds | Earlier score | Share of the earlier time |\n|---|---|---|---|---|")
    for train, test in (one.split("=") for one in sets):
        sides = [(None, ["data.test=false", *settings]), *[(earlier, [])] * bool(earlier)]
        runs = [[scored(train, test, seed, *side) for side in sides] for seed in range(seeds)]
        means = [list(map(statistics.mean, zip(*side, strict=True))) for side in zip(*runs, strict=True)]
        (score, seconds), before = means[0], means[-1]
        compared = f"{before[0]:.1%} | {seconds / before[1]:.2f}" if earlier else " | "
        print(f"| {Path(train).as_posix()} | {score:.1%} | {seconds:.0f} | {compared} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("sets", nargs="+")
    parser.add_argument("--earlier", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--set", action="append", default=[])
    arguments = parser.parse_args()
    main(arguments.sets, arguments.earlier, arguments.seeds, arguments.set)
