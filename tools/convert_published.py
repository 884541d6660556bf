"""Convert PLSC's and Graphcore's published recipes. `make sweep` runs this where it has them.

    python tools/convert_published.py REFERENCE

REFERENCE holds `plsc-recipes/` and `graphcore-dino-configs.yml`.
"""

import sys
import tempfile
from pathlib import Path

import parfocal
from parfocal.config.formats import read_document
from parfocal.config.loader import load_recipe


def main(reference):
    graphcore = reference / "graphcore-dino-configs.yml"
    files = [
        *sorted(reference.glob("plsc-recipes/*.yaml")),
        *(f"{graphcore}:{name}" for name in read_document(graphcore).tree),
    ]
    with tempfile.TemporaryDirectory() as folder:
        for file in files:
            result = parfocal.convert(str(file), output=Path(folder, "recipe.yaml"))
            assert load_recipe(result.path).as_tree() == result.recipe, f"{file} changes as it is written"
    print(f"{len(files)} recipes of PLSC and Graphcore convert.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
