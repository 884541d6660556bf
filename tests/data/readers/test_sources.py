import gzip
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import parfocal
from parfocal import BadInputError
from parfocal.config.loader import load_recipe
from parfocal.data.decode.decoder import decode
from parfocal.data.splits.locator import locate_splits
from parfocal.data.splits.sampling import stratified_sample
from parfocal.data.splits.task_data import task_data

from support import TINY_CNN, write_photos
from support.packing import idx_bytes


def splits_of(source, *overrides):
    recipe = load_recipe(source, overrides)
    return task_data(recipe.changed(data=locate_splits(recipe)), (8, 8)).open()


def labelled(dataset):
    return [(os.path.relpath(dataset.name(i)), dataset.classes[dataset.label(i)]) for i in range(len(dataset))]


@pytest.mark.parametrize("name", ["val", "valid", "validation", "Valid"])
def test_the_validation_folder_is_found(name):
    write_photos(Path("d/train"), 3)
    write_photos(Path("d", name), 2)
    write_photos(Path("d/test"), 1)
    splits = splits_of("d")
    assert (len(splits.train), len(splits.val["val"]), splits.train.classes) == (9, 6, ("blue", "green", "red"))


def test_a_class_may_be_called_train():
    write_photos(Path("d"), 2, classes=["bus", "train"])
    assert splits_of("d").train.classes == ("bus", "train")


def test_the_hold_out_is_stratified_and_apart_from_training():
    write_photos(Path("d"), 20, classes=["big"])
    write_photos(Path("d"), 2, seed=1, classes=["small"])
    write_photos(Path("d"), 1, seed=2, classes=["lone"])
    first, again, other = (splits_of("d", "data.val=0.25", f"seed={seed}") for seed in (0, 0, 1))
    assert first.val["val"].class_counts().tolist() == [5, 0, 1]
    assert len({*labelled(first.train), *labelled(first.val["val"])}) == 23 == len(first.train) + len(first.val["val"])
    assert labelled(first.val["val"]) == labelled(again.val["val"]) == labelled(other.val["val"])
    assert (len(splits_of("d", "data.val=0").train), splits_of("d", "data.val=0").val) == (23, {})
    assert stratified_sample(splits_of("d", "data.val=0").train, 12, seed=0).class_counts().tolist() == [10, 1, 1]


def test_a_class_missing_from_validation_shifts_no_label():
    write_photos(Path("d/train"), 1)
    write_photos(Path("d/val"), 1, classes=["red"])
    assert splits_of("d").val["val"].labels.tolist() == [2]


def test_a_class_found_only_in_validation_is_refused():
    write_photos(Path("d/train"), 1)
    write_photos(Path("d/val"), 1, classes=["Red"])
    with pytest.raises(BadInputError, match=r"training data lacks: 'Red'. Did you mean 'red'"):
        splits_of("d")


def test_litter_is_neither_image_nor_class_and_a_loop_of_links_ends():
    write_photos(Path("d"), 1, classes=["10", "9", "__MACOSX", ".ipynb_checkpoints"])
    shutil.copy("d/9/0.jpg", "d/9/._0.jpg")
    shutil.copy("d/9/0.jpg", "d/9/UPPER.JPG")
    Path("d/empty").mkdir()
    Path("d/9/Thumbs.db").touch()
    Path("d/9/loop").symlink_to("..")
    Path("d/9/self").symlink_to("self")
    train = splits_of("d", "data.val=0").train
    assert (train.classes, len(train)) == (("9", "10"), 3)


def test_links_are_followed_but_never_up_into_the_other_split():
    write_photos(Path("d/train"), 1, classes=["a", "a/@eaDir", "lost+found"])
    write_photos(Path("d/val"), 1, classes=["a"])
    write_photos(Path("elsewhere"), 1, classes=["b"])
    Path("d/train/b").symlink_to("../../elsewhere/b")
    Path("d/train/a/1.jpg").symlink_to("0.jpg")
    Path("d/train/a/up").symlink_to("../..")
    Path("elsewhere/b/back").symlink_to("../../d/train")
    os.mkfifo("d/train/a/pipe.jpg")
    expected = [("d/train/a/0.jpg", "a"), ("d/train/a/1.jpg", "a"), ("d/train/b/0.jpg", "b")]
    assert labelled(splits_of("d").train) == expected


def test_empty_and_flat_folders_are_explained():
    Path("empty").mkdir()
    write_photos(Path("d"), 2)
    with pytest.raises(BadInputError, match="holds no images"):
        splits_of("empty")
    with pytest.raises(BadInputError, match=r"2 images, but none in a class folder.*task=dino"):
        splits_of("d/red")
    with pytest.raises(BadInputError, match=r"does not exist. Did you mean 'empty'"):
        splits_of("d", "data.val=emty")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("a b/0.jpg sea lion\nc/0.jpg 7\n", "utf-8"),
        ("a b\\0.jpg\tsea lion\r\n\r\nc\\0.jpg\t7.0\r\n", "utf-16"),
        ('# made by hand\n  "a b/0.jpg"   sea lion  \n./c/0.jpg 7', "utf-8-sig"),
    ],
)
def test_list_files_as_people_save_them(text, encoding):
    write_photos(Path("d"), 1, classes=["a b", "c"])
    Path("d/list.txt").write_bytes(text.encode(encoding))
    shutil.copy("d/list.txt", "elsewhere.txt")
    expected = [("d/a b/0.jpg", "sea lion"), ("d/c/0.jpg", "7")]
    assert labelled(splits_of("d/list.txt", "data.val=0").train) == expected
    assert labelled(splits_of("elsewhere.txt", "data.val=0", "data.root=d").train) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("red/0.jpg a\nred/9.jpg b", r"list.txt:2: there is no image 'red/9.jpg'"),
        ("red/0.jpg", r":1: expected"),
        ("", "no images"),
    ],
)
def test_a_bad_list_names_its_line(text, message):
    write_photos(Path(), 1)
    Path("list.txt").write_text(text)
    with pytest.raises(BadInputError, match=message):
        splits_of("list.txt")


def write_idx(path, array):
    data = idx_bytes(array)
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(gzip.compress(data) if path.endswith(".gz") else data)


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx(suffix):
    pixels = np.arange(4 * 5 * 6).reshape(4, 5, 6)
    for split, labels in (("train", [3, 1, 1, 2]), ("t10k", [3, 3, 3, 2])):
        write_idx(f"d/{split}-images-idx3-ubyte{suffix}", pixels)
        write_idx(f"d/{split}-labels-idx1-ubyte{suffix}", np.array(labels))
    splits = splits_of("d")
    assert [name for _, name in labelled(splits.val["val"])] == ["3", "3", "3", "2"]
    assert np.array_equal(splits.train.open(2), pixels[2])
    damaged = Path(f"d/train-images-idx3-ubyte{suffix}")
    damaged.write_bytes(damaged.read_bytes()[:-9])
    with pytest.raises(BadInputError, match="train-images-idx3-ubyte"):
        splits_of("d")


@pytest.mark.parametrize("layout", ["binary-10", "binary-100", "python-10", "python-100"])
def test_cifar(layout):
    pictures = np.random.RandomState(0).randint(256, size=(3, 32, 32, 3), dtype=np.uint8)
    planes, labels, names = pictures.transpose(0, 3, 1, 2).reshape(3, -1), [1, 0, 1], ["cat", "ant"]
    form, hundred = layout.split("-")[0], layout.endswith("100")
    folder = Path("d/cifar-100-x" if hundred else "d/cifar-10-x")
    folder.mkdir(parents=True)
    for name in ("train", "test") if hundred else ("data_batch_1", "test_batch"):
        if form == "binary":
            rows = [bytes([9] * hundred + [label]) + row.tobytes() for label, row in zip(labels, planes, strict=True)]
            (folder / f"{name}.bin").write_bytes(b"".join(rows))
            (folder / ("fine_label_names.txt" if hundred else "batches.meta.txt")).write_text("cat\nant\n\n")
        else:
            (folder / name).write_bytes(
                pickle.dumps({b"data": planes, b"fine_labels" if hundred else b"labels": labels}, 2)
            )
            meta = {"fine_label_names" if hundred else "label_names": names}
            (folder / ("meta" if hundred else "batches.meta")).write_bytes(pickle.dumps(meta))
    splits = splits_of("d")
    assert [name for _, name in labelled(splits.val["val"])] == ["ant", "cat", "ant"]
    assert np.array_equal(splits.train.open(1), pictures[1])


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("made-by-pickle",)


def test_a_cifar_pickle_runs_no_code():
    Path("d").mkdir()
    Path("d/data_batch_1").write_bytes(pickle.dumps({"data": MakesFolder()}))
    with pytest.raises(BadInputError, match="runs no pickled code"):
        splits_of("d")
    assert not Path("made-by-pickle").exists()


def test_a_split_may_be_called_training_and_what_is_left_out_is_named(messages):
    write_photos(Path("d/Training"), 3)
    write_photos(Path("d/validation"), 2)
    write_photos(Path("d/extra"), 1)
    Path("d/Training/yellow").mkdir()
    splits = splits_of("d")
    assert (splits.train.classes, len(splits.val["val"])) == (("blue", "green", "red"), 6)
    assert "the images in extra are left out" in messages[0]
    assert messages[1].endswith("so they are no classes: yellow.")


def test_images_that_cannot_be_read_are_found_before_training(messages):
    write_photos(Path("d/train"), 3, seed=1)
    for photo in write_photos(Path("d/val"), 2).glob("red/*"):
        photo.rename(photo.with_suffix(".heic")).write_bytes(b"not for Pillow")
    parfocal.train("d", TINY_CNN, dry_run=True)
    assert "the images of red cannot be read. For example, " in messages[-1]
    for photo in Path("d/val").glob("*/*.jpg"):
        photo.write_bytes(photo.read_bytes()[:700])
    with pytest.raises(BadInputError, match=r"images of .*val cannot be read.*truncated"):
        parfocal.train("d", TINY_CNN, output="run")
    assert not Path("run").exists()


@pytest.mark.parametrize("values", [np.int32([[0, 200]]), np.float32([[0, 200]]), np.float32([[-1, 1]])])
def test_a_tiff_of_unknown_scale_is_not_guessed_at(values):
    Image.fromarray(values).save("odd.tiff")
    with Image.open("odd.tiff") as image, pytest.raises(ValueError, match="no known scale"):
        decode(image, channels=1)


def test_validating_on_the_training_data_is_pointed_out(photos, messages):
    parfocal.train(photos / "train", TINY_CNN | {"data.val": photos / "train"}, dry_run=True)
    assert "all images of data.val repeat training images" in messages[0]


def test_a_stray_word_among_numbered_labels_is_pointed_out(messages):
    write_photos(Path(), 3, classes=["a"])
    Path("list.txt").write_text("a/0.jpg 0\na/1.jpg tbd\na/2.jpg 1")
    splits_of("list.txt", "data.val=0")
    assert any(message.endswith("are classes too: tbd.") for message in messages)
