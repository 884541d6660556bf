import json
from pathlib import Path

import jsonschema
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from parfocal import BadInputError
from parfocal.config.durations import Clock
from parfocal.config.formats import read_document, to_yaml
from parfocal.config.json_schema import recipe_json_schema
from parfocal.config.loader import bundled_recipes, load_recipe


def write(name, text, encoding="utf-8"):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("r.yaml", "optimizer: {lr: 1e-3}\ntrain:\n  epochs: 3\n", "utf-8"),
        ("r.yml", "optimizer: {lr: 1e-3}\r\ntrain:\r\n  epochs: 3\r\nmodel:\r\n", "utf-8-sig"),
        ("r.yaml", "# café\noptimizer: {lr: 1e-3}\ntrain: {epochs: 3}", "utf-8"),
        ("r.json", '{\n\t"optimizer": {"lr": 1e-3},\n\t"train": {"epochs": 3}}', "utf-16"),
        ("r.toml", "[optimizer]\nlr = 1e-3\n[train]\nepochs = 3\n", "utf-8"),
        ("r.YAML", "```yaml\noptimizer:\xa0{lr: 1e-3}\ntrain:\n\xa0\xa0epochs:\xa03.0\n```\n", "utf-8"),
        ("r.toml", "```\n[optimizer]\nlr\xa0=\xa01e-3\n[train]\nepochs = 3\n```", "utf-8"),
    ],
)
def test_every_format_gives_the_same_recipe(name, text, encoding):
    assert load_recipe(write(name, text, encoding)) == load_recipe({"optimizer": {"lr": 0.001}, "train": {"epochs": 3}})


def test_extends_merges_mappings_replaces_lists_and_keeps_paths_relative_to_their_file(tmp_path):
    write("bases/a.yaml", "data: {train: ../photos, size: 64}\nmodel: {freeze: [a, b]}\ntrain: {steps: 5}\nseed: 1")
    write("bases/b.yaml", "seed: 2\nema: 0.9")
    child = "extends: [bases/a.yaml, bases/b.yaml]\nmodel: {freeze: [c]}\ntrain: {epochs: 2}\nema: {warmup: no}"
    recipe = load_recipe(write("child.yaml", child), ["data.val=held"])
    assert (recipe.data.train, recipe.data.val, recipe.data.size) == (
        str(tmp_path / "photos"),
        str(tmp_path / "held"),
        64,
    )
    assert (recipe.seed, recipe.model.freeze, recipe.train.epochs, recipe.train.steps) == (2, ("c",), 2, None)
    assert (recipe.ema.decay, recipe.ema.warmup) == (0.9, False)


def test_a_bundled_recipe_can_be_named_and_extended():
    assert load_recipe(write("r.yaml", "extends: fashion-mini")) == load_recipe("fashion-mini")


def test_overrides_are_yaml_and_the_last_wins():
    overrides = ["train.epochs=3", "train.steps=7", "seed=1", "seed=2", "model.freeze=*.bias", "data.size=[8, 16]"]
    recipe = load_recipe("synthetic", [*overrides, "classify.loss.0.weight=2", "classify.loss.1=sigmoid"])
    assert (recipe.train.epochs, recipe.train.steps, recipe.seed) == (None, 7, 2)
    assert (recipe.model.freeze, recipe.data.size) == (("*.bias",), (8, 16))
    assert [(term.name, term.weight) for term in recipe.classify.loss] == [("cross_entropy", 2), ("sigmoid", 1)]


@pytest.mark.parametrize("folder", ["2024", "take #2", "a: b", "2024-05-01", "synthetic"])
def test_a_real_folder_is_a_path_whatever_yaml_makes_of_its_name(folder, tmp_path):
    Path(folder).mkdir()
    assert load_recipe(folder).data.train == str(tmp_path / folder)
    if folder != "synthetic":
        assert load_recipe("fashion-mini", [f"data.val={folder}"]).data.val == str(tmp_path / folder)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epoch=3", "unknown key 'train.epoch'. Did you mean 'train.epochs'"),
        ("lr=3", "Did you mean 'optimizer.lr'"),
        ("train.batch_size=many", "train.batch_size should be 'auto' or a whole number, not 'many'"),
        ("train.batch_size=true", "train.batch_size cannot be true"),
        ("optimizer.lr=.nan", "optimizer.lr should be"),
        ("data.val=1.5", "data.val should be less than 1"),
        ("optimizer.name=adamww", "Did you mean 'adamw'"),
        ("classify.loss=sigmod", "Did you mean 'sigmoid'"),
        ("checkpoint.every=3 dogs", "'2 epochs'"),
        ("evaluate.every=10 min", "depend on the machine"),
        ("schedule.warmup=0.1", "schedule.warmup"),
        ("train.norm_batch=7", "must divide batch_size"),
        ("schedule.kind=step", "needs `milestones` or `every`"),
        ("augment.crop_area=[1, 0.5]", "smaller number first"),
        ("model.freeze=[*.bias]", "put quotes around"),
        ("version=2", "Upgrade Parfocal"),
        ("epochs 3", "not an override"),
    ],
)
def test_a_bad_override_is_explained(override, message):
    with pytest.raises(BadInputError) as raised:
        load_recipe("synthetic", [override])
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("r.yaml", "seed: 1\ntrain:\n  epochs: 2\n  bach_size: 3", r"r.yaml:4: unknown key .*'train.batch_size'"),
        ("r.json", '{"seed": 1,\n"train": {\n"epochs": "x"}}', r"r.json:3: train.epochs should be a number"),
        ("r.toml", "seed = 1\n[train]\nepochs = 'x'", r"r.toml:3: train.epochs"),
        ("r.yaml", "train.epochs: 3", r"nest it: train: \{epochs"),
        ("r.yaml", "train: {epochs: 1, steps: 2}", "not both"),
        ("r.yaml", "seed: 1\nseed: 2", r"r.yaml:2: .*duplicate key"),
        ("r.json", '{"seed": 1, "seed": 2}', "given twice"),
        ("r.yaml", "train:\n\tepochs: 1", "spaces, not tabs"),
        ("r.json", '{"seed": 1,\n}', r"r.json:2: not valid JSON.*no comma after the last"),
        ("r.json", '{"data": {"train": "C:\\photos"}}', "write a path with /"),
        ("r.yaml", 'data: {train: "C:\\photos"}', "write a path with /"),
        ("r.toml", 'data.train = "C:\\photos"', "write a path with /"),
        ("r.yaml", "- a list", "a mapping of keys"),
        ("r.yaml", "seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("r.yaml", "extends: fashion-mni", r"r.yaml:1: extends.*Did you mean 'fashion-mini'"),
        ("r.yaml", "a: &a [*a]", "nested more than"),
        ("r.yaml", "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9)), "aliases"),
    ],
)
def test_a_bad_file_is_explained_with_its_line(name, text, message):
    with pytest.raises(BadInputError, match=message):
        load_recipe(write(name, text))


def test_a_cycle_is_named():
    write("b.yaml", "extends: a.yaml")
    with pytest.raises(BadInputError, match=r"cycle: a.yaml -> b.yaml -> a.yaml"):
        load_recipe(write("a.yaml", "extends: b.yaml"))


@pytest.mark.parametrize(
    ("duration", "updates"),
    [(7, 7), ("7", 7), ("2 epochs", 40), ("0.5 epoch", 10), ("10%", 30), ("5 epochs - 1", 99), ("0.01%", 1), (0, 0)],
)
def test_durations(duration, updates):
    assert Clock(epoch=20, total=300).steps(duration) == updates


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@example({"data.table.label_column": ["\x85", "a\u2028b", ":a", "?1"], "model.prefix": "a\u2029 b"})
@given(
    st.fixed_dictionaries(
        {},
        optional={
            "optimizer.lr": st.floats(0, 10),
            "model.prefix": st.text(st.characters(codec="utf-8")),
            "model.freeze": st.lists(st.sampled_from(["*.bias", "no", "1", "1e3", "a: b", "[x]", "null"])),
            "data.size": st.integers(1, 999) | st.tuples(st.integers(1, 99), st.integers(1, 99)),
            "schedule": st.sampled_from(["linear", [{"kind": "step", "every": "2 epochs"}]]),
            "ema": st.floats(0, 0.999),
            "data.balance": st.booleans() | st.floats(0, 1),
            "data.table.label_column": st.lists(st.integers(1, 9) | st.text(min_size=1)),
        },
    )
)
def test_a_written_recipe_reads_back_the_same(overrides):
    recipe = load_recipe("synthetic", overrides)
    assert load_recipe(write("r.yaml", to_yaml(recipe.as_tree()))) == recipe
    assert load_recipe(write("r.json", json.dumps(recipe.as_tree()))) == recipe


def test_the_json_schema_takes_real_recipes_and_refuses_wrong_ones():
    validator = jsonschema.Draft202012Validator(json.loads(json.dumps(recipe_json_schema())))
    for path in bundled_recipes().values():
        validator.validate(read_document(path).tree)
        validator.validate(load_recipe(path).as_tree())
    validator.validate({"extends": "base.yaml", "model": {"freeze": "layer1"}, "classify": {"loss": "sigmoid"}})
    assert not validator.is_valid({"train": {"epoch": 3}})
    assert not validator.is_valid({"train": {"batch_size": "many"}})
