"""How often a gallery search names strangers, and how often it names the enrolled, beside its own estimates of both.

    python benchmarks/gallery.py MODEL IDENTITIES [--enrolled 25] [--photos 10 1] [--draws 10]

IDENTITIES has a folder for each, and the model has seen none of them. Each draw enrols some with their first photos. It
then searches for their other photos, and for those of as many strangers.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np

import parfocal
from parfocal.core.messages import quiet


def rates(model, identities, enrolled, photos, seed):
    drawn = [identities[place] for place in np.random.RandomState(seed).permutation(len(identities))]
    with tempfile.TemporaryDirectory() as gallery, quiet():
        for number, files in enumerate(drawn[:enrolled]):
            Path(gallery, str(number)).mkdir()
            for file in files[:photos]:
                shutil.copy(file, Path(gallery, str(number)))
        own = {file: str(number) for number, files in enumerate(drawn[:enrolled]) for file in files[photos:]}
        known = model.predict(list(own), gallery=gallery)
        strangers = model.predict([file for files in drawn[enrolled:][:enrolled] for file in files], gallery=gallery)
    named = np.mean([one.label is not None for one in strangers])
    found = np.mean([one.label == name for one, name in zip(known, own.values(), strict=True)])
    return named, known.gallery.strangers_named, found, known.gallery.enrolled_named


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("identities", type=Path)
    parser.add_argument("--enrolled", type=int, default=25)
    parser.add_argument("--photos", type=int, nargs="+", default=[10, 1])
    parser.add_argument("--draws", type=int, default=10)
    options = parser.parse_args()
    model, folders = parfocal.load(options.model), sorted({file.parent for file in options.identities.rglob("*.*")})
    identities = [sorted(folder.iterdir()) for folder in folders]
    print("| Photos each | Strangers named | Estimated | Enrolled named | Estimated |\n|---|---|---|---|---|")
    for photos in options.photos:
        draws = [rates(model, identities, options.enrolled, photos, seed) for seed in range(options.draws)]
        means = np.array(draws, float).mean(0)
        print(f"| {photos} | {' | '.join('' if np.isnan(one) else f'{one:.1%}' for one in means)} |", flush=True)


if __name__ == "__main__":
    main()
