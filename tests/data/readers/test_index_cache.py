"""The cache of indexes, and of what is built once."""

import multiprocessing
import os
import shutil
import time
from pathlib import Path

import pytest

from parfocal.core.io.cache import built_once, cache_folder
from parfocal.data.readers import find_splits, folders, index_cache, open_dataset, recordio
from parfocal.data.readers.shards import tars
from parfocal.data.stores import contents_state

from support import write_photos
from support.packing import encoded, record, write_records, write_tar

SETTLING = 0.03


@pytest.fixture(autouse=True)
def _small_sets_are_cached(_in_own_folder, monkeypatch):
    monkeypatch.setattr(index_cache, "FEWEST_CACHED", 1)
    monkeypatch.setattr(index_cache, "SETTLING_SECONDS", SETTLING)
    write_photos(Path("d"), 2)


def settled(path="d"):
    time.sleep(2 * SETTLING)
    images = open_dataset(find_splits(Path(path))[0])
    return [(images.name(i), images.classes[images.label(i)]) for i in range(len(images))]


def on_disk():
    return [(str(path), path.parts[1]) for path in sorted(Path("d").glob("*/*.jpg"))]


@pytest.mark.parametrize(
    ("path", "module", "reader"),
    [("d", folders, "_index_tree"), ("d.tar", tars, "_spans"), ("rec", recordio, "_label")],
)
def test_a_second_opening_reads_no_data_and_says_the_same(path, module, reader, monkeypatch, messages):
    Path("d/loose.png").write_bytes(encoded(0))
    write_tar("d.tar", {"a.png": encoded(0), "a.cls": "é"})
    write_records([record(1, encoded(0))])
    before = sorted(Path().rglob("*"))
    first, said = settled(path), list(messages)
    monkeypatch.delattr(module, reader)
    assert (settled(path), messages, sorted(Path().rglob("*"))) == (first, said * 2, before)
    assert first == {"d": on_disk(), "d.tar": [("d.tar#a.png", "é")], "rec": [("rec/train.rec@0", "1")]}[path]


def test_a_second_opening_does_not_list_the_class_folders(monkeypatch):
    for number in range(2, 200):
        os.link("d/red/0.jpg", f"d/red/{number}.jpg")
    first, seen, is_litter = settled(), [], folders.is_litter
    monkeypatch.setattr(folders, "is_litter", lambda name: seen.append(name) or is_litter(name))
    assert settled() == first
    assert 0 < len(seen) < 100


def rename_and_set_the_time_back():
    status = Path("d/red").stat()
    Path("d/red/0.jpg").rename("d/red/7.jpg")
    os.utime("d/red", ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [
        lambda: shutil.copy("d/red/0.jpg", "d/red/9.jpg"),
        lambda: Path("d/red/0.jpg").unlink(),
        lambda: Path("d/red/0.jpg").rename("d/blue/9.jpg"),
        lambda: Path("d/red").rename("d/pink"),
        lambda: shutil.copy("d/red/0.jpg", "d/empty"),
        lambda: shutil.copytree("d/red", "later"),
        rename_and_set_the_time_back,
    ],
)
def test_a_change_in_the_folders_is_noticed(change):
    Path("d/empty").mkdir()
    Path("d/linked").symlink_to("../later")
    before = settled()
    change()
    assert before != settled() == on_disk()


def test_a_change_in_shards_or_records_is_noticed():
    for label in (1, 2):
        write_tar("s/0.tar", {"a.png": encoded(0), "a.cls": str(label)})
        write_records([record(label)])
        assert [name for _, name in settled("s") + settled("rec")] == [str(label)] * 2
    shutil.copy("s/0.tar", "s/1.tar")
    assert len(settled("s")) == 2


def test_data_that_has_just_changed_is_not_cached(monkeypatch):
    monkeypatch.setattr(index_cache, "SETTLING_SECONDS", 3600)
    assert (settled(), list(cache_folder().rglob("*.npz"))) == (on_disk(), [])


@pytest.mark.parametrize("spoil", [lambda data: data[:-40], lambda data: data.replace(b"red/0", b"red/5"), bytes.upper])
def test_a_damaged_cache_is_built_again(spoil):
    settled()
    assert any(cache_folder().rglob("*.npz"))
    for file in cache_folder().rglob("*.npz"):
        file.write_bytes(spoil(file.read_bytes()))
    assert settled() == on_disk()


def test_another_versions_cache_is_not_read(monkeypatch):
    time.sleep(2 * SETTLING)
    assert index_cache.cached_index("key", lambda _: (1, {"built": 1}))["built"] == 1
    assert index_cache.cached_index("key", lambda _: (1, {"built": 2}))["built"] == 1
    monkeypatch.setattr(index_cache, "INDEX_VERSION", index_cache.INDEX_VERSION + 1)
    assert index_cache.cached_index("key", lambda _: (1, {"built": 3}))["built"] == 3


def test_a_cache_that_cannot_be_written_only_warns(monkeypatch, messages):
    monkeypatch.setenv("PARFOCAL_CACHE", "d/red/0.jpg/cache")
    assert settled() == on_disk()
    assert "Set PARFOCAL_CACHE" in messages[0]


def slowly(what):
    Path(f"{what}-by-{os.getpid()}").touch()
    time.sleep(0.2)
    return 7


def ask_for_both():
    assert index_cache.cached_index("key", lambda _: (1, {"value": slowly("index")}))["value"] == 7
    folder = built_once("kind", "key", "state", lambda folder: (folder / "file").write_text(str(slowly("folder"))))
    assert (folder / "file").read_text() == "7"


def test_of_several_ranks_one_builds_even_after_a_builder_died():
    def die(folder):
        (folder / "half").touch()
        os._exit(9)

    context = multiprocessing.get_context("fork")
    for targets, code in (([lambda: built_once("kind", "key", "state", die)], 9), ([ask_for_both] * 4, 0)):
        ranks = [context.Process(target=target) for target in targets]
        for rank in ranks:
            rank.start()
        assert [rank.join(60) or rank.exitcode for rank in ranks] == [code] * len(ranks)
    assert [len(list(Path().glob(f"{what}-by-*"))) for what in ("index", "folder")] == [1, 1]
    assert not any(cache_folder().rglob("half"))


def test_a_store_tells_when_an_image_is_written_over():
    write_tar("d.tar", {"a.png": encoded(0), "a.cls": "1"})
    write_records([record(1, encoded(0))])
    for path, file in (("d", "d/red/1.jpg"), ("d.tar", "d.tar"), ("rec/train.rec", "rec/train.rec")):
        store = open_dataset(Path(path)).store
        before = contents_state(store)
        time.sleep(SETTLING)
        assert contents_state(open_dataset(Path(path)).store) == before
        Path(file).write_bytes(Path(file).read_bytes()[::-1])
        assert contents_state(store) != before
