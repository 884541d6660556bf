"""Whether a model's answers can be believed: its scores, unknown images, wrong labels beside cleanlab, and heat maps.

    python benchmarks/trust.py SET SET [SET ...] [--runs FOLDER] [--only answers new_class labels heat_maps]

Each SET is of another domain, and holds `train/` and `test/` with class folders. A run in FOLDER/SET-0 is used again.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import parfocal
from parfocal.data.audit.wrong_labels import suspect_classes
from parfocal.data.dataset import Dataset
from parfocal.data.stores import Files
from parfocal.inference.portfolio_features import portfolio_features
from parfocal.models.portfolio import PORTFOLIO
from parfocal.tasks.classify.report.calibration import Reliability

OTHERS, DRAWS, CHANGED = 100, 10, 0.05


def model_of(data, run, *settings):
    return parfocal.load(run if run.exists() else parfocal.train(data, ["data.test=false", *settings], output=run).run)


def flagged(predictions):
    return f"{np.mean([one.unknown for one in predictions]):.1%}"


def answers(sets, runs):
    print("\n| Set | Accuracy | Mean score | Calibration error | Own images flagged | Other domains flagged |")
    for own in sets:
        found = (model := model_of(own / "train", runs / f"{own.name}-0")).predict(own / "test")
        scores, are_right = map(
            np.array, zip(*((one.score, one.label == Path(one.path).parent.name) for one in found), strict=True)
        )
        others = [sorted(other.glob("test/*/*")) for other in sets if other != own]
        shares = ", ".join(flagged(model.predict(paths[:: max(1, len(paths) // OTHERS)])) for paths in others)
        error = Reliability.of(scores, are_right).error
        cells = f"{are_right.mean():.1%}", f"{scores.mean():.3f}", f"{error:.3f}", flagged(found), shares
        print(f"| {own.name} | {' | '.join(cells)} |", flush=True)


def new_class(sets, runs):
    print("\n| Set | Class left out | Its images flagged |")
    for own in sets:
        left_out, *kept = sorted((own / "train").iterdir())
        for folder in kept:
            shutil.copytree(folder, runs / f"{own.name}-less" / folder.name, dirs_exist_ok=True)
        model = model_of(runs / f"{own.name}-less", runs / f"{own.name}-less-0", "log.report=false")
        print(f"| {own.name} | {left_out.name} | {flagged(model.predict(own / 'test' / left_out.name))} |", flush=True)


def labels(sets, _):
    """cleanlab gets the same features, and fits its own cross-validated classifier on them."""
    from cleanlab.classification import CleanLearning
    from sklearn.linear_model import LogisticRegression

    print("\n| Set | Changes among as many top suspects | cleanlab, C = 1 | cleanlab, C = 30 |")
    for own in sets:
        paths = sorted(own.glob("train/*/*"))
        classes, truth = np.unique([path.parent.name for path in paths], return_inverse=True)
        rows, count, shares = np.arange(len(paths)), round(CHANGED * len(paths)), []
        images = Dataset("", Files(Path(), map(str, paths)), rows, truth, tuple(classes))
        features = portfolio_features([images], {}, "auto").values
        for random in map(np.random.RandomState, range(100, 100 + DRAWS)):
            changed, given = random.choice(rows, count, replace=False), truth.copy()
            given[changed] = (given[changed] + random.randint(1, len(classes), count)) % len(classes)
            images = Dataset("", Files(Path(), map(str, paths)), rows, given, tuple(classes))
            rankings = [[one.index for one in suspect_classes([images], features, rows)]]
            for strength in (1, 30):
                issues = CleanLearning(
                    LogisticRegression(C=strength), seed=0, find_label_issues_kwargs={"n_jobs": 1}
                ).find_label_issues(features, given)
                rankings.append(np.argsort(issues["label_quality"].to_numpy()))
            shares.append([np.isin(changed, ranking[:count]).mean() for ranking in rankings])
        print(f"| {own.name} | {' | '.join(f'{share:.1%}' for share in np.mean(shares, 0))} |", flush=True)


def planted(paths, folder, random):
    """Every other image gets a dark spot of a tenth of its side. Returns their boxes."""
    boxes = {}
    for number, path in enumerate(paths):
        picture, name = Image.open(path).convert("RGB").resize((160, 160)), ("sound", "defect")[number % 2]
        (folder / name).mkdir(parents=True, exist_ok=True)
        if name == "defect":
            boxes[folder / name / f"{number}.png"] = box = np.tile(random.randint(4, 140, 2), 2) + np.array(
                [0, 0, 16, 16]
            )
            ImageDraw.Draw(picture).ellipse(box.tolist(), (20, 15, 10), (200, 190, 170), 2)
        picture.save(folder / name / f"{number}.png")
    return boxes


def heat_maps(sets, runs):
    print("\n| Backgrounds | Network | Defects found | Peaks on the defect |")
    random, own = np.random.RandomState(0), sets[0]
    planted(sorted(own.glob("train/*/*")), runs / "spots/train", random)
    boxes = planted(sorted(own.glob("test/*/*"))[::7], runs / "spots/test", random)
    for one in (one for one in PORTFOLIO if not one.needs_budget):
        settings = f"model.name={one.weights}", f"data.size={one.size}", "log.report=false", "train.steps=0"
        model = model_of(
            runs / "spots/train",
            runs / f"spots-{one.network}",
            *settings,
            "data.resize=squash",
            "data.crop_fraction=1",
            "augment.crop=center",
            "augment.flip=0",
        )
        found = model.predict(list(boxes), explain=runs / f"heat-{one.network}")
        hits = [
            (box[:2] <= at.heat_map.peak).all() and (at.heat_map.peak <= box[2:]).all()
            for at, box in zip(found, boxes.values(), strict=True)
        ]
        named = sum(at.label == "defect" for at in found)
        print(f"| {own.name} | {one.network} | {named} of {len(hits)} | {sum(hits)} of {len(hits)} |", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (answers, new_class, labels, heat_maps)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", type=Path)
    parser.add_argument("--runs", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.only:
            parts[name](options.sets, options.runs or Path(scratch))
