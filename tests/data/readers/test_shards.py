"""Tar and Parquet shards."""

import gzip
import os
import pickle
import shutil
import sys
import tarfile
from decimal import Decimal
from pathlib import Path

import pytest

import parfocal
from parfocal import BadInputError, RunFailedError
from parfocal.config.sections.data import Data
from parfocal.core.io.cache import cache_folder
from parfocal.data.readers import find_splits, has_labels, open_dataset, shards
from parfocal.data.splits.reader import open_split

from support import TINY_CNN, TINY_DINO, TINY_FACES, assert_identical, last_state, write_people
from support.packing import encoded, pack, write_parquet, write_tar


def contents(path, **options):
    """The grey level and the class of each image."""
    images = open_dataset(Path(path), **options)
    return [(images.open(i).getpixel((0, 0)), images.classes[images.label(i)]) for i in range(len(images))]


def write_sample(path, grey):
    if path.endswith(".parquet"):
        return write_parquet(path, {"image": [encoded(grey)], "label": ["a"]})
    return write_tar(path, {"x.png": encoded(grey), "x.cls": "a"})


def test_every_layout_gives_the_same_metrics(photos, run):
    lines = [f"{file} {file.parent.name}\n" for file in sorted(photos.glob("val/*/*"))]
    Path("list.txt").write_text("".join(lines))
    for pattern in ("tar/val-{}.tar", "gz/val-{}.tar.gz", "hub/data/validation-0000{}-of-00002.parquet"):
        pack(photos / "val", pattern)
    shutil.make_archive("archive", "gztar", photos, "val")
    expected = parfocal.eval(run.run, photos / "val")
    assert expected.samples == 15
    for layout in ("list.txt", "tar", "tar/val-{0..1}.tar", "gz/*.tar.gz", "hub", "archive.tar.gz"):
        assert parfocal.eval(run.run, layout) == expected, layout


@pytest.mark.parametrize("suffix", ["tar", "parquet"])
def test_a_run_on_shards_that_stops_moves_and_changes_its_workers_equals_one_on_folders(photos, suffix):
    settings = TINY_CNN | {"train.steps": 6, "data.workers": 0}
    for split in ("train", "val"):
        pack(photos / split, f"d/{split}-{{}}.{suffix}")
    whole = parfocal.train(photos, settings, output="whole")
    parfocal.train("d", settings | {"train.stop_at": 3}, output="parts")
    Path("d").rename("moved [1]")
    shutil.rmtree(cache_folder())
    parts = parfocal.train("moved [1]", settings | {"data.workers": 2}, output="parts", resume=True)
    assert_identical(last_state("parts"), last_state("whole"))
    assert parts.metrics == whole.metrics != {}


def test_recognition_and_dino_train_on_shards_as_on_folders():
    pack(write_people(Path("people"), "abcdef"), "labelled/{}.parquet")
    files = sorted(Path("people").glob("*/*"))
    write_tar("bare.tar", {file.name: file.read_bytes() for file in files})
    for name, settings, packed in (("faces", TINY_FACES, "labelled"), ("dino", TINY_DINO, "bare.tar")):
        for number, source in enumerate(("people", packed)):
            parfocal.train(source, settings | {"train.steps": 2}, output=f"{name}{number}")
        assert_identical(last_state(f"{name}0"), last_state(f"{name}1"))


@pytest.mark.parametrize(
    ("names", "train", "val"),
    [
        (["train-0.tar", "train-1.tar", "val-0.tar", "test-0.tar"], [0, 1], [2]),
        (["in1k-train-0.tgz", "in1k-train-1.tgz", "in1k-validation-0.tgz", "in1k-validation-1.tgz"], [0, 1], [2, 3]),
        (["train/0.tar", "train/1.tar.xz", "train/._1.tar", "valid/0.tar.bz2"], [0, 1], [3]),
        (["data/train-0.parquet", "data/train-1.parquet", "data/test-0.parquet"], [0, 1], None),
        (["constraints-0.tar", "constraints-1.tar"], [0, 1], None),
    ],
)
def test_splits_are_found_by_name(names, train, val):
    for grey, name in enumerate(names):
        write_sample(f"d/{name}", grey)
    assert [path and [grey for grey, _ in contents(path)] for path in find_splits(Path("d"))[:2]] == [train, val]


def test_splits_are_never_mixed_and_patterns_are_checked():
    for grey, name in enumerate(["test-08.tar", "test-09.tar", "test-10.tar", "val-0.tar"]):
        write_sample(f"d/{name}", grey)
    assert [grey for grey, _ in contents("d/{val-0,test-{09..10}}.tar")] == [3, 1, 2]
    for path, message in {
        "d": "several splits: test, val",
        "d/test-{08..11}.tar": r"test-11\.tar, and there is no such shard",
        "d/train-*.tar": "no such shard",
        "d/test-{0..99999999999}.tar": "more than 1,000,000 shards",
        "d/test-{{08..10}.tar": "is not a pattern",
        "d/test-8.tar": "does not exist. Did you mean",
    }.items():
        with pytest.raises(BadInputError, match=message):
            open_dataset(find_splits(Path(path))[0])


def test_an_archive_beside_its_unpacked_images_is_passed_over(photos):
    shutil.copytree(photos / "val", "d")
    write_sample("d/train.tar", 0)
    assert len(open_dataset(find_splits(Path("d"))[0])) == 15


def test_the_ways_a_tar_holds_labels():
    entries = {
        "./a.cls": "7\n",
        "b.PNG": encoded(1),
        "b.json": '{"width": 3, "label": 7.0}',
        "b.txt": "a caption",
        "./a.png": encoded(2),
        "a.mask.png": encoded(3),
        "._a.png": b"litter",
        "__MACOSX/a.png": b"litter",
        "v1.2/c.d.png": encoded(4),
        "v1.2/c.d.cls": "\ufeffsea lion",
        "e.rgb.png": (tarfile.LNKTYPE, "./a.png"),
        "e.cls": (tarfile.SYMTYPE, "v1.2/c.d.cls"),
    }
    assert contents(write_tar("d.tar", entries)) == [(1, "7"), (2, "7"), (4, "sea lion"), (2, "sea lion")]


def test_fields_are_named_as_webdataset_names_them():
    entries = {"a.PNG": encoded(1), "a.CLS": "3", "b.input.png": encoded(2), "b.output.cls": "4", "b.json": "{}"}
    entries |= {"c.png": encoded(3), "c.json.gz": gzip.compress(b'{"cls": [5]}'), "__meta__/logo.png": encoded(4)}
    assert contents(write_tar("d.tar", entries)) == [(1, "3"), (2, "4"), (3, "5")]


def test_a_key_that_comes_again_is_another_sample_and_a_label_alone_a_correction():
    def sample(key, grey, label):
        return [(f"{key}.png", encoded(grey)), (f"{key}.cls", label)]

    entries = [*sample(0, 1, "a"), *sample(1, 2, "b"), *sample(0, 3, "c"), ("1.cls", "d")]
    assert sorted(contents(write_tar("d.tar", entries))) == [(1, "a"), (2, "d"), (3, "c")]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        *[(cell, "has no label") for cell in ("NaN", "NA", "[]")],
        ('{"name": "b"}', "not one name"),
        ("['a', 'b']", "not one"),
    ],
)
def test_missing_values_and_objects_are_no_classes(cell, message):
    write_tar("d.tar", {"a.png": encoded(0), "a.cls": "[a]", "b.png": encoded(1), "b.cls": cell})
    write_parquet("d.parquet", {"image": [encoded(0), encoded(1)], "label": ["[a]", cell]})
    for path in ("d.tar", "d.parquet"):
        with pytest.raises(BadInputError, match=message):
            contents(path)


def test_a_missing_word_is_a_class_if_the_user_or_the_model_says_so():
    write_tar("d.tar", {"a.png": encoded(0), "a.cls": "EU", "b.png": encoded(1), "b.cls": "NA"})
    for options in ({"data": Data(table={"missing": []})}, {"known": ("EU", "NA")}):
        assert contents("d.tar", **options) == [(0, "EU"), (1, "NA")]


@pytest.mark.parametrize("values", [[-1.0, 0.25], [-1, -2], [Decimal("-1.0"), Decimal("2.5")]])
def test_minus_one_is_a_value_among_values(values):
    for grey, value in enumerate(values):
        write_parquet(f"d/{grey}.parquet", {"image": [encoded(grey)], "label": [value]})
    assert [float(label) for _, label in contents("d", needs_labels=False)] == values


def test_parquet_images_may_be_paths_and_labels_lists_of_one():
    Path("d/images").mkdir(parents=True)
    Path("d/images/2.png").write_bytes(encoded(2))
    cells = [{"bytes": encoded(1), "path": None}, {"bytes": None, "path": "images/2.png"}]
    features = {"kind": {"feature": {"names": ["z", "y"], "_type": "ClassLabel"}, "_type": "List"}}
    write_parquet("d/data/0.parquet", {"image": cells, "kind": [[1], [0]]}, features=features)
    assert contents("d/data/0.parquet") == [(1, "y"), (2, "z")]
    with pytest.raises(BadInputError, match=r"only the path of the image 'images/2\.png'"):
        contents(write_parquet("e.parquet", {"image": cells, "label": [0, 1]}))


def test_an_archive_of_class_folders_is_read_to_the_depth_asked():
    write_tar("d.tgz", {f"all/{name}/0.png": encoded(grey) for grey, name in enumerate(["a/x", "a/y", "ab/x"])})
    assert contents("d.tgz") == [(0, "a"), (1, "a"), (2, "ab")]
    assert contents("d.tgz", class_depth=None) == [(0, "a/x"), (1, "a/y"), (2, "ab/x")]


def test_numbered_labels_keep_their_numbers_and_get_their_names():
    write_tar("d/train/0.tar", {"a.png": encoded(0), "a.cls": "2", "b.png": encoded(1), "b.cls": "0"})
    assert open_dataset(Path("d/train"), class_count=5).labels.tolist() == [2, 0]
    with pytest.raises(BadInputError, match=r"0\.tar#a\.png: the label 2 is not one of the 2 classes"):
        open_dataset(Path("d/train"), class_count=2)
    Path("d/classes.txt").write_text("crane\nowl\ncrane\n")
    assert contents("d/train") == [(0, "crane (2)"), (1, "crane (0)")]
    Path("d/classes.txt").write_text("crane\nowl\n")
    with pytest.raises(BadInputError, match="has the label 2, and only 2 are named"):
        contents("d/train")


def test_a_shard_without_class_0_gets_its_names_by_number():
    write_tar("d.tar", {"a.png": encoded(0), "a.cls": "1", "b.png": encoded(1), "b.cls": "2"})
    images = open_split("d.tar", Data(classes=["x", "y", "z"]), (8, 8))
    assert [images.label_text(index) for index in range(2)] == ["y", "z"]


def test_a_missing_label_is_named_unless_none_is_needed():
    write_tar("d.tar", {"a.png": encoded(0), "a.cls": "1", "b.png": encoded(1)})
    write_parquet("d.parquet", {"image": [encoded(0), encoded(1)], "label": [1, -1]})
    for path, name in (("d.tar", r"b\.png"), ("d.parquet", "1")):
        with pytest.raises(BadInputError, match=f"#{name} has no label"):
            contents(path)
        assert (contents(path, needs_labels=False), has_labels(Path(path))) == ([(0, ""), (1, "")], False)
    assert has_labels(write_sample("labelled/0.tar", 0).parent)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"a.left.png": b"", "a.right.png": b"", "a.cls": "1"}, r"a\.left\.png and a\.right\.png are one sample"),
        ({"a.png": b"", "a.json": "{"}, r"a\.json: Expecting"),
        ({"a.png": b"", "a.json": '{"label": [1, 2]}'}, r"a\.json: the label \[1, 2\] is not one name"),
        ({"a.png": b"", "a.cls": b"\xff"}, r"a\.cls: 'utf-8'"),
        ({"a.txt": "words"}, "holds no images"),
    ],
)
def test_a_tar_that_makes_no_sense_is_explained(entries, message):
    with pytest.raises(BadInputError, match=message):
        contents(write_tar("d.tar", entries))


def test_no_entry_is_written_anywhere(tmp_path):
    Path("secret.png").write_bytes(encoded(9))
    entries = {"up": (tarfile.SYMTYPE, str(tmp_path)), "out.png": (tarfile.SYMTYPE, str(tmp_path / "secret.png"))}
    for stem in ("../../../../escaped", f"{tmp_path}/absolute", "up/through", "out"):
        entries = {f"{stem}.png": encoded(1), f"{stem}.cls": "a"} | entries
    write_tar("d.tar.gz", entries)
    before = set(tmp_path.parent.rglob("*"))
    images = open_dataset(Path("d.tar.gz"))
    written = [path for path in set(tmp_path.parent.rglob("*")) - before if path.is_file() and path.stat().st_size]
    assert [(path.name, path.is_relative_to(cache_folder())) for path in written] == [("shard.tar", True)]
    assert [images.open(index).getpixel((0, 0)) for index in (1, 2, 3)] == [1, 1, 1]
    with pytest.raises(OSError, match="it is empty"):
        images.open(0)


@pytest.mark.parametrize("suffix", ["tar.gz", "parquet"])
def test_a_shard_is_repacked_once_and_again_when_it_changes(suffix):
    def copies():
        return [path.stat().st_mtime_ns for path in cache_folder().glob("*/*/*") if path.suffix in ("", ".tar")]

    path = write_sample(f"d.{suffix}", 1)
    assert contents(path) == [(1, "a")]
    first = copies()
    assert (contents(path.absolute()), copies(), len(first)) == ([(1, "a")], first, 1)
    of_a_running_job = open_dataset(path)
    os.utime(path, (1, 1))
    assert (contents(path), of_a_running_job.open(0).getpixel((0, 0))) == ([(1, "a")], 1)
    os.utime(write_sample(str(path), 2), (2, 2))
    assert (contents(path), len(copies())) == ([(2, "a")], 1)


@pytest.mark.parametrize("suffix", ["tar.gz", "tar.xz", "parquet"])
def test_a_cut_download_is_named_and_leaves_nothing(suffix):
    path = write_sample(f"d.{suffix}", 1)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(BadInputError, match=rf"Cannot (decompress|read) d\.{suffix}"):
        contents(path)
    assert list(cache_folder().glob("*/*/*")) == []


def test_repacking_without_a_cache_says_what_to_set(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("PARFOCAL_CACHE", "file/cache")
    with pytest.raises(RunFailedError, match="Set PARFOCAL_CACHE to a folder"):
        contents(write_sample("d.tgz", 1))


def test_parquet_columns_are_found_by_name_or_by_kind():
    cells = [{"bytes": encoded(grey), "path": f"{grey}.png"} for grey in (1, 2)]
    names = {"fine_label": ["z", "y"], "coarse_label": ["c"]}
    write_parquet("a.parquet", {"mask": cells[::-1], "img": cells, "coarse_label": [0, 0], "fine_label": [1, 0]}, names)
    write_parquet("b.parquet", {"id": [5, 6], "photo": cells, "species": [1, 0]}, {"species": ["z", "y"]})
    write_parquet("c.parquet", {"JPG": [cell["bytes"] for cell in cells], "Label": [" y", "z"]})
    for name in "abc":
        assert contents(f"{name}.parquet") == [(1, "y"), (2, "z")]
    images = pickle.loads(pickle.dumps(open_dataset(Path("a.parquet"))))
    assert (images.classes, images.name(1)) == (("z", "y"), "a.parquet#1:2.png")
    with pytest.raises(BadInputError, match="name their classes differently"):
        contents("{a,c}.parquet")
    with pytest.raises(BadInputError, match=r"needs one column of encoded images.* has path, label"):
        contents(write_parquet("d.parquet", {"path": ["a.png"], "label": [0]}))


def test_columns_may_be_named():
    write_parquet("d.parquet", {"image": [encoded(1)], "right": [encoded(2)], "label": ["a"], "kind": ["b"]})
    write_tar("d.tar", {"0.png": encoded(1), "0.right.png": encoded(2), "0.cls": "a", "0.json": '{"kind": "b"}'})
    for path, image in (("d.parquet", "right"), ("d.tar", "right.png")):
        assert (contents(path), contents(path, data=Data(table={"image_column": image, "label_column": "kind"}))) == (
            [(1, "a")],
            [(2, "b")],
        )
        with pytest.raises(BadInputError, match="knid"):
            contents(path, data=Data(table={"label_column": "knid"}))


def test_a_missing_extra_names_its_command(monkeypatch):
    write_sample("d.parquet", 0)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(BadInputError, match=r"pip install 'parfocal\[parquet\]'"):
        contents("d.parquet")


def test_workers_index_large_sets_alike(monkeypatch):
    for grey in range(5):
        write_sample(f"d/{grey}.tgz", grey)
    monkeypatch.setattr(shards, "_BYTES_WORTH_WORKERS", 0)
    monkeypatch.setattr("parfocal.core.system.parallel.usable_cores", lambda: 2)
    assert contents("d") == [(grey, "a") for grey in range(5)]
    Path("d/3.tgz").write_bytes(b"not gzip")
    with pytest.raises(BadInputError, match=r"3\.tgz"):
        contents("d")
