"""How well a run's estimate foretells its test score, over many small draws from a larger set.

    python benchmarks/estimates.py PHOTOS [--draws 20] [--images 80] [KEY=VALUE ...]

PHOTOS has class folders in train/, from which the draws are taken, and in test/ or val/, which is their test split.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np

import parfocal
from parfocal.core.messages import quiet
from parfocal.data.readers import open_dataset
from parfocal.data.splits.reader import scored_path


def main(photos, draws, count, overrides):
    pool, test, rows = open_dataset(photos / "train"), scored_path(str(photos), "test"), []
    print("| Draw | Best validation score | Estimate | Interval | Test |\n|---|---|---|---|---|")
    for draw in range(draws):
        with tempfile.TemporaryDirectory() as folder, quiet():
            chosen = np.sort(np.random.RandomState(draw).permutation(len(pool))[:count])
            (listed := Path(folder, "draw.txt")).write_text(
                "".join(f"{pool.name(index)}\t{pool.label_text(index)}\n" for index in chosen)
            )
            settings = [f"data.test={test}", "log.report=false", "log.tensorboard=false", *overrides]
            result = parfocal.train(listed, settings, output=Path(folder, "run"))
        one = result.estimate
        rows.append((picked := result.metrics.get(one.metric, one.value), one, tested := result.test[one.metric]))
        print(
            f"| {draw} | {picked:.1%} | {one.value:.1%} | {one.low:.1%} to {one.high:.1%} | {tested:.1%} |", flush=True
        )
    for name, errors in (
        ("The best validation score", [100 * (picked - tested) for picked, _, tested in rows]),
        ("The estimate", [100 * (one.value - tested) for _, one, tested in rows]),
    ):
        print(
            f"\n{name} is off by {statistics.mean(map(abs, errors)):.1f} points, with a bias of {np.mean(errors):+.1f}."
        )
    covered = sum(one.low <= tested <= one.high for _, one, tested in rows)
    width = statistics.mean(100 * (one.high - one.low) for _, one, _ in rows)
    print(f"{covered} of {draws} intervals cover the test score. They are {width:.0f} points wide.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--images", type=int, default=80)
    arguments = parser.parse_intermixed_args()
    main(arguments.photos.absolute(), arguments.draws, arguments.images, arguments.overrides)
