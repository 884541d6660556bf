"""`parfocal train` with no settings: the estimate, the test score, and the time to the command's end.

    python benchmarks/defaults.py TRAIN=TEST [TRAIN=TEST ...] [--seeds 3] [--keep FOLDER] [--set KEY=VALUE]

The run does not see the test images, and is not timed on them.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import yaml
from measuring import measured


def result_of(*command):
    run = measured(["-m", "parfocal", *command, "--json"])
    return json.loads(run.said[-1][1]), run.seconds


def main(options, folder):
    print("| Data | Seed | Network | Steps | Estimate | Test | Seconds |\n|---|---|---|---|---|---|---|")
    for train, test in (one.split("=") for one in options.sets):
        name, rows = Path(train).parent.name, []
        for seed in range(options.seeds):
            run = folder / f"{name}-{seed}"
            trained, seconds = result_of("train", train, "data.test=false", f"seed={seed}", *options.set, "-o", run)
            score = result_of("eval", run, test)[0]["metrics"][trained["metric"]]
            estimate = "{value:.3f} ({low:.3f} to {high:.3f})".format(**trained["estimate"])
            model = network_of(run)
            print(f"| {name} | {seed} | {model} | {trained['steps']} | {estimate} | {score:.3f} | {seconds:.0f} |")
            rows.append((score, seconds))
        score, seconds = map(statistics.mean, zip(*rows, strict=True))
        print(f"| {name} | mean | | | | {score:.3f} | {seconds:.0f} |", flush=True)


def network_of(run):
    recipe = yaml.safe_load((run / "recipe.yaml").read_text())
    return f"{recipe['model']['name']} at {recipe['data']['size']}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="A folder for the runs.")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments, arguments.keep or Path(scratch))
