"""Convert every config of the `mmpretrain` wheel, and build each network. `make sweep` runs this.

    python tools/sweep_mmpretrain.py CONFIGS [ORACLE]

ORACLE is a folder with MMEngine's digest of each resolved config (`mmpretrain_sha256.json`) and MMPretrain's parameter
counts (`mmpretrain_timm_map.json`). Without it, those two are not compared.
"""

import hashlib
import json
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode

import parfocal
from parfocal.config.loader import load_recipe
from parfocal.core.system.parallel import on_all_cores
from parfocal.data.transforms.preprocessing import Preprocessing
from parfocal.importers.mmpretrain.configs import resolve_config
from parfocal.models.analysis.size import count_parameters
from parfocal.models.building import build_network
from parfocal.optim.groups import parameter_scales
from parfocal.training.setup.defaults import resolve_inputs

FEWEST_BUILT = 360


class NoInitialisation(TorchFunctionMode):
    """A meta tensor has no values to set, yet PyTorch spends most of a network's construction on pretending to."""

    SKIPPED = frozenset(
        {"uniform_", "kaiming_uniform_", "normal_", "trunc_normal_", "erfinv_", "clamp_", "mul_", "add_"}
    )

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if (
            getattr(function, "__name__", "") in self.SKIPPED
            and (tensor := args[0] if args else kwargs["tensor"]).is_meta
        ):
            return tensor
        return function(*args, **kwargs)


def digest(config):
    return hashlib.sha256(json.dumps(config, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def is_data(config):
    try:
        return bool(digest(config))
    except TypeError:
        return False


def parameters(path):
    """Of the network of the converted file, which must load as the very recipe that the original gives."""
    with tempfile.TemporaryDirectory() as folder:
        result = parfocal.convert(path, output=Path(folder, "recipe.yaml"))
        assert load_recipe(result.path).as_tree() == result.recipe, f"{path} changes as it is written"
        recipe = load_recipe(result.path, ["data.train=synthetic", "model.pretrained=false"])
    recipe, _ = resolve_inputs(recipe, trust_code=False)
    with torch.device("meta"):
        network = build_network(
            recipe.model.name,
            recipe.model.args,
            recipe.data.synthetic.classes,
            Preprocessing.from_recipe(recipe.data).shape,
        )
    parameter_scales(network, recipe.optimizer)
    return count_parameters(network)


def examine(path):
    """The config, and its network's count of parameters. A refusal takes the place of either."""
    config = None
    try:
        config = resolve_config(path)
        with NoInitialisation():
            return config, parameters(path)
    except parfocal.BadInputError as error:
        return config, error


def main(configs, oracle=None):
    digests = json.loads((oracle / "mmpretrain_sha256.json").read_text())["sha256"] if oracle else {}
    counts = json.loads((oracle / "mmpretrain_timm_map.json").read_text()) if oracle else {}
    tally, refusals, faults = Counter(), Counter(), []
    paths = sorted(path for path in configs.rglob("*.py") if "_base_" not in path.parts)
    torch.set_num_threads(1)
    with on_all_cores(examine, paths) as results:
        for path, (config, count) in zip(paths, results, strict=True):
            name = path.relative_to(configs).as_posix()
            if config is None or not is_data(config):  # MMEngine cannot load those either
                faults += [str(count)] * (name in digests)
                continue
            is_classifier = config.get("model", {}).get("type") == "ImageClassifier"
            tally.update(resolved=1, classifiers=is_classifier)
            faults += [f"{name} resolves differently"] * (digests.get(name, digest(config)) != digest(config))
            if isinstance(count, parfocal.BadInputError):
                refusals[re.sub(r"^\S+: | To go on.*", "", str(count).splitlines()[:2][-1].strip())[:110]] += (
                    is_classifier
                )
                continue
            tally.update(built=1)
            if count != (wanted := counts.get(name, {}).get("params") or count):
                faults.append(f"{name} has {count:,} parameters, not {wanted}")
    for reason, count in (+refusals).most_common():
        print(f"{count:4} {reason}")
    print(f"{tally['resolved']} configs resolve. Of {tally['classifiers']} classifiers, {tally['built']} are built.")
    print(*faults or ["All match the oracle." if oracle else "No oracle was given."], sep="\n")
    return bool(faults) or tally["built"] < FEWEST_BUILT


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])))
