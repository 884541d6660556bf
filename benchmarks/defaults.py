"""`parfocal train` with no settings, beside an earlier release: the test score, and the time to the command's end.

    python benchmarks/defaults.py TRAIN=TEST [TRAIN=TEST ...] [--earlier SOURCE] [--seeds 3] [--keep FOLDER]

SOURCE is the src folder of the earlier release. Neither side is timed on the test images.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from measuring import measured


def scored(train, test, run, settings, source=None):
    environment = {"PYTHONPATH": str(source)} if source else {}
    seconds = measured(["-m", "parfocal", "train", train, *settings, "-o", str(run)], **environment).seconds
    said = measured(["-m", "parfocal", "eval", str(run), test, "--json"], **environment).said
    metrics = json.loads(said[-1][1])["metrics"]
    return metrics.get("top1", metrics.get("r2")), seconds


def summary(runs):
    scores, seconds = zip(*runs, strict=True)
    return f"{statistics.mean(scores):.1%} ({', '.join(f'{score:.1%}' for score in scores)})", statistics.mean(seconds)


def main(options, folder):
    print("| Data | Test score | Seconds | Earlier score | Share of the earlier time |\n|---|---|---|---|---|")
    for train, test in (one.split("=") for one in options.sets):
        now, before, name = [], [], Path(train).parent.name
        for seed in range(options.seeds):
            settings = [f"seed={seed}", *options.set]
            now.append(scored(train, test, folder / f"{name}-{seed}", ["data.test=false", *settings]))
            if options.earlier and seed < (options.earlier_seeds or options.seeds):
                before.append(scored(train, test, folder / f"{name}-earlier-{seed}", settings, options.earlier))
        score, seconds = summary(now)
        compared = f"{summary(before)[0]} | {seconds / summary(before)[1]:.2f}" if before else " | "
        print(f"| {name} | {score} | {seconds:.0f} | {compared} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("sets", nargs="+")
    parser.add_argument("--earlier", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--earlier-seeds", type=int, help="Fewer, as that side takes longer.")
    parser.add_argument("--keep", type=Path, help="A folder for the runs.")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments, arguments.keep or Path(scratch))
