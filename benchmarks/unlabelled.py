"""What unlabelled images bring: a few labels of each class, and the other training images without theirs.

    python benchmarks/unlabelled.py TRAIN TEST --labels 15 [--unlabelled FOLDER ...] [--classes 3] [--set KEY=VALUE]

TRAIN and TEST are class folders. `--unlabelled` folders take the place of the other training images, or with `--rest`
join them. With `--classes`, only the first so many are labelled and tested, so the others are of no known class.
The time is the whole command's, with its three test scores.
"""

import argparse
import json
import random
import shutil
import tempfile
from pathlib import Path

from measuring import measured


def laid_out(options, folder):
    classes = sorted(one for one in options.train.iterdir() if one.is_dir())
    more = [file for one in options.unlabelled for file in sorted(one.rglob("*.*"))]
    for place, one in enumerate(classes):
        random.Random(options.seed).shuffle(files := sorted(one.iterdir()))
        labelled = options.labels * (place < (options.classes or len(classes)))
        more += files[labelled:] if options.rest or not options.unlabelled else []
        if labelled:
            shutil.copytree(options.test / one.name, folder / "data/test" / one.name)
            (own := folder / "data/train" / one.name).mkdir(parents=True)
            for file in files[:labelled]:
                shutil.copy(file, own)
    (folder / "more").mkdir()
    for number, file in enumerate(more):
        shutil.copy(file, folder / "more" / f"{number}{file.suffix}")


def main(options, folder):
    laid_out(options, folder)
    settings = [f"data.unlabelled={folder}/more", *(options.set or ["model.name=mobilenetv3_large_100"])]
    run = measured(["-m", "parfocal", "train", f"{folder}/data", *settings, "-o", f"{folder}/run", "--json"])
    teaching = json.loads(run.said[-1][1])["teaching"]
    print("| Model | Network | Estimate | Test | Milliseconds |\n|---|---|---|---|---|")
    for one in teaching["models"]:
        estimate = "{value:.1%} ({low:.1%} to {high:.1%})".format(**one["estimate"])
        test = "not kept" if one["test"] is None else f"{one['test']:.1%}"
        network = f"{one['network']} at {one['size'][0]}"
        print(f"| {one['role']} | {network} | {estimate} | {test} | {one['milliseconds']:.1f} |")
    print(f"{run.seconds:.0f} s, with {teaching['taught']:,} unlabelled images. Left out: {teaching['left_out']}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--labels", type=int, default=15)
    parser.add_argument("--unlabelled", type=Path, nargs="+", default=[])
    parser.add_argument("--rest", action="store_true")
    parser.add_argument("--classes", type=int)
    parser.add_argument("--seed", type=int, default=0, help="Of the draw of labelled images.")
    parser.add_argument("--keep", type=Path, help="A new folder for the images and the run.")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments, arguments.keep or Path(scratch))
