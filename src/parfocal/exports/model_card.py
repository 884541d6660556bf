"""The `README.md` of a model folder, in the form that the Hugging Face Hub shows."""

import re
from collections.abc import Iterator
from pathlib import Path

import timm

from parfocal.config.formats import to_yaml
from parfocal.config.loader import is_run, load_recipe
from parfocal.config.recipe import Recipe
from parfocal.core.errors import ParfocalError
from parfocal.core.io.export_files import CARD_MARK
from parfocal.core.messages import one_cell
from parfocal.core.metrics import metric_named
from parfocal.data.decode.decoder import USUAL_TONES
from parfocal.data.splits.assignment import TEST
from parfocal.inference.source import ModelSource
from parfocal.models.building import timm_config
from parfocal.models.metadata import ModelMetadata
from parfocal.models.weights.files import download_from_hub
from parfocal.models.weights.pretrained import is_hub_name
from parfocal.tasks import task_spec
from parfocal.training.runs.record import RunRecord
from parfocal.version import __version__

_MOST_CLASSES_SHOWN = 50
_MOST_ANCESTORS = 10
_UNKNOWN = "not stated where the weights are; find it out before you share this model"


def model_card(source: ModelSource, name: str, *, for_timm: bool) -> str:
    metadata, steps = source.metadata, source.metadata.preprocessing
    recipe = None if source.run is None else source.run.read_recipe()
    origins = list(_origins(recipe) if recipe else [_origin("Weights", source.name, metadata.network)])
    bases = [match[1] for _, where, _ in origins if (match := re.fullmatch(r"hf[-_]hub:([^@]+).*", where))]
    about = {
        "library_name": "timm" if for_timm else "onnx",
        "pipeline_tag": "image-classification" if metadata.head_names else "image-feature-extraction",
        "tags": ["parfocal", "onnx"],
    } | ({"base_model": bases[0]} if bases else {})
    classes = ", ".join(map(_code, metadata.head_names[:_MOST_CLASSES_SHOWN]))
    facts = {
        "Network": _code(metadata.network),
        "Input": f"{'×'.join(map(str, steps.shape))}, {'grey' if steps.channels == 1 else steps.channel_order.upper()}",
        "Resize": f"{steps.resize}, {steps.interpolation}, to {'×'.join(map(str, steps.resize_to))}; then the centre",
        "Mean and std": f"{list(steps.mean)} and {list(steps.std)}, of pixels from 0 to 1",
    }
    if steps.white_level != USUAL_TONES.white_level:
        facts["16-bit images"] = f"First scaled to 8 bits, with {steps.white_level} as white"
    if steps.background != USUAL_TONES.background:
        facts["Transparent images"] = f"First laid over the colour {list(steps.background)}"
    if classes:
        count, kind = len(metadata.head_names), "classes" if metadata.classes else metadata.outputs[0]
        facts[f"{count:,} {kind}"] = classes + ", …" * (count > _MOST_CLASSES_SHOWN)
    parts = [
        f"---\n{to_yaml(about).strip()}\n---\n{CARD_MARK}",
        f"# {_code(name)}",
        f"This {task_spec(metadata.task).title} was exported by Parfocal {__version__}.",
        _table(("", ""), [*facts.items(), *_training(source, recipe)]),
        "## Starting weights and licences",
        _table(("", "Source", "Licence"), [(role, _code(where), terms) for role, where, terms in origins])
        if origins
        else "It was trained from random weights.",
        "The terms of the training images apply too. This card grants no licence of its own.",
        "## Use",
        _usage(metadata, for_timm=for_timm),
    ]
    return "\n\n".join(parts) + "\n"


def _training(source: ModelSource, recipe: Recipe | None) -> Iterator[tuple[str, str]]:
    if source.run is None or recipe is None or (model := (record := source.run.read_record()).model) is None:
        return
    sizes = [split.samples for split in record.data.values()]
    is_taught = record.teaching and any(one.role == "student" and one.model for one in record.teaching.models)
    taught = f", and {record.teaching.taught:,} that a teacher labelled" if record.teaching and is_taught else ""
    yield "Training", f"{model.step:,} steps of {recipe.train.batch}, on {sizes[0]:,} images{taught}"
    if (one := record.estimate) is not None:
        text = metric_named(record.all_metrics, one.metric).text
        interval = f"95% interval: {text(one.low)} to {text(one.high)}"
        # What follows the method are class names, which would have to be escaped.
        yield "On new data", f"{_code(one.metric)} {text(one.value)} ({interval}), from {one.method.partition(';')[0]}"
    if (test := record.current_test) is not None:
        yield "Test", f"{_scores(test.metrics, record)}, on {record.data[TEST].samples:,} images, scored once"
    if model.metrics:
        yield "Validation", f"{_scores(model.metrics, record)}, on {sizes[1]:,} images, which also picked these weights"


def _scores(values: dict[str, float], record: RunRecord) -> str:
    named = ((name, value, metric_named(record.all_metrics, name)) for name, value in values.items())
    return ", ".join(f"{_code(name)} {one.text(value, 2)}" for name, value, one in named if not one.is_trivial)


def _origins(recipe: Recipe | None) -> Iterator[tuple[str, str, str]]:
    """Each (role, name, licence), back through the runs that this one started from."""
    pending = [("", recipe)]
    for _ in range(_MOST_ANCESTORS):
        if not pending:
            return
        owner, recipe = pending.pop(0)
        assert recipe is not None
        teachers = dict.fromkeys([*recipe.teachers(), recipe.unlabelled.teachers_weights])
        named = [("starting weights", recipe.model.pretrained), *(("teacher", one) for one in teachers)]
        for role, where in ((f"{owner}{role}", where) for role, where in named if where):
            if isinstance(where, str) and is_run(Path(where)):
                yield role.capitalize(), Path(where).name, "a run of Parfocal's, under the terms of its own sources"
                pending.append((f"{role}: ", load_recipe(where, trust_code=True)))
            else:
                yield _origin(role.capitalize(), where, recipe.model.name)


def _origin(role: str, where: str | bool, network: str) -> tuple[str, str, str]:
    """A path is cut to its last part, as the card is for others."""
    if where is True:
        config = timm_config(network)
        return role, f"timm's {network}", (config and config.license) or _UNKNOWN
    if not is_hub_name(where := str(where)):
        return role, where.partition("?")[0] if "://" in where else Path(where).name, _UNKNOWN
    owner, _, name = (repository := where.partition(":")[2]).partition("/")
    if owner == "timm" and name in timm.list_pretrained() and (config := timm_config(name)) and config.license:
        return role, where, config.license
    try:
        card = download_from_hub(repository, ["README.md"]).read_text(encoding="utf-8", errors="replace")
    except ParfocalError:
        return role, where, "its card on the Hub could not be read; look there before you share this model"
    stated = re.search(r"^license: *['\"]?([\w.-]+)", card.partition("\n---")[0], re.MULTILINE)
    return role, where, stated[1] if stated else _UNKNOWN


def _usage(metadata: ModelMetadata, *, for_timm: bool) -> str:
    onnx = "`model.onnx` holds its classes and preprocessing as JSON, under the metadata key `parfocal`."
    if not for_timm:
        return onnx
    if metadata.preprocessing.channel_order == "bgr":
        onnx += " It takes BGR, as above. The weights for timm take RGB."
    is_ours = timm.models.model_entrypoint(metadata.network.partition(".")[0]).__module__.startswith("parfocal.")
    registering = "import parfocal.models.building  # makes this network known to timm\n" * is_ours
    return f"""```python
{registering}import timm

model = timm.create_model("local-dir:FOLDER", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
```

{onnx}"""


def _table(heading: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *rows))


def _code(text: str) -> str:
    """A name that stays text."""
    return "`" + one_cell(text).replace("`", "'").replace("|", "\\|") + "`"
