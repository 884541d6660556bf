"""Downloads as they are published. Discovery looks only at the files' names, so the images here are empty."""

import json
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest

from parfocal import BadInputError
from parfocal.config.loader import load_recipe
from parfocal.data.readers import find_splits, open_dataset

PETS = ("cat", "dog", "fox")
IDS = [(f"{kind[0]}{number:02}", kind) for kind in PETS for number in range(4)]


def touch(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def classes_in(*folders, classes=PETS):
    touch(*(f"{folder}/{name}/{number}.jpg" for folder in folders for name in classes for number in range(2)))


def images_in(folder, ids=IDS):
    touch(*(f"{folder}/{name}.jpg" for name, _ in ids))


def table(path, header, row=lambda name, kind: f"{name}.jpg,{kind}", ids=IDS):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("\n".join([*[header] * bool(header), *(row(*one) for one in ids)]))


def data_with(*overrides):
    return load_recipe("synthetic", overrides).data


def sources(path="d", *overrides):
    return [one and one.as_posix() for one in find_splits(Path(path), data_with(*overrides))]


def labels(path="d", *overrides):
    data = data_with(*overrides)
    images = open_dataset(find_splits(Path(path), data).train, data)
    flags = images.all_labels().flags(len(images.classes))
    names = [" ".join(name for name, has in zip(images.classes, row, strict=True) if has) for row in flags]
    return {Path(images.name(index)).stem: name for index, name in enumerate(names)}


@pytest.mark.parametrize(
    "folders",
    [
        ("train", "valid", "test"),
        ("Training", None, "Testing"),
        ("training_set", None, "test_set"),
        ("seg_train/seg_train", None, "seg_test/seg_test"),
        ("archive/chest/TrainSet", "archive/chest/ValSet", None),
    ],
)
def test_folders_that_hold_the_same_classes_are_splits(folders):
    folders = [one and f"d/{one}" for one in folders]
    classes_in(*filter(None, folders))
    assert sources() == folders


@pytest.mark.parametrize("classes", [("bus", "car", "train"), ("test", "control", "treated"), ("train", "plane")])
def test_a_class_with_a_splits_name_stays_a_class(classes):
    classes_in("d", classes=classes)
    assert sources() == ["d", None, None]


def test_splits_without_labels_are_no_classes():
    images_in("d/box_train"), images_in("d/box_test"), images_in("d/query")
    with pytest.raises(BadInputError, match="are splits, and their images have no class folders and no table"):
        sources()


def test_versions_of_one_set_are_asked_about():
    classes_in("d/colour", "d/grey")
    with pytest.raises(BadInputError, match=r"data.train=d/colour"):
        sources()
    assert sources("d", "data.discover=false") == ["d", None, None]


def test_a_competition_has_its_table_beside_its_splits():
    images_in("d/train"), touch("d/test/x.jpg", "d/test/y.jpg")
    table("d/train.csv", "id,breed", lambda name, kind: f"{name},{kind}")
    table("d/sample_submission.csv", "id,breed", lambda name, _: f"{name},cat", [("x", ""), ("y", "")])
    assert labels() == dict(IDS)


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("metadata.csv", "file_name,label", lambda name, kind: f"{name}.jpg,{kind}"),
        ("metadata.jsonl", "", lambda name, kind: json.dumps({"file_name": f"{name}.jpg", "label": kind})),
        (
            "_classes.csv",
            "filename, cat, dog, fox",
            lambda name, kind: ", ".join([f"{name}.jpg", *(str(int(kind == one)) for one in PETS)]),
        ),
    ],
)
def test_each_split_may_hold_its_own_table(name, header, row):
    for split in ("train", "valid"):
        images_in(f"d/{split}"), table(f"d/{split}/{name}", header, row)
    assert sources() == [f"d/train/{name}", f"d/valid/{name}", None]
    assert labels() == dict(IDS)


def test_images_in_several_parts_are_found_from_one_table():
    images_in("d/part_1", IDS[::2]), images_in("d/part_2", IDS[1::2])
    table("d/meta.csv", "image_id,dx,site", lambda name, kind: f"{name},{kind},{'arm' if name < 'd02' else 'leg'}")
    with pytest.raises(BadInputError, match=r"label_column=dx +\('dx': cat, dog, fox\)\n.*label_column=site"):
        labels()
    assert labels("d", "data.table.label_column=dx") == dict(IDS)


def test_lists_of_paths_divide_class_folders():
    touch(*(f"d/images/{kind}/{name}.jpg" for name, kind in IDS))
    table("d/meta/train.txt", "", lambda name, kind: f"{kind}/{name}", IDS[::2])
    table("d/meta/test.txt", "", lambda name, kind: f"{kind}/{name}", IDS[1::2])
    assert sources() == ["d/meta/train.txt", None, "d/meta/test.txt"]
    assert labels() == dict(IDS[::2])


def test_a_word_that_ends_in_val_names_no_split():
    images_in("d/images")
    table("d/festival.csv", "image,label")
    table("d/sample_submission.csv", "image,label", lambda name, _: f"{name}.jpg,cat")
    assert sources()[0] == "d/festival.csv"


def test_saved_predictions_do_not_replace_class_folders():
    touch(*(f"d/{kind}/{name}.jpg" for name, kind in IDS))
    table("d/out.csv", "path,label", lambda name, kind: f"{kind}/{name}.jpg,{'cat' if name < 'd02' else 'fox'}")
    assert labels() == dict(IDS)


@pytest.mark.parametrize("odd", ["date", "label", "photo", "target", "width"])
def test_a_class_may_have_any_title(odd):
    images_in("d")
    one_hot = lambda name, kind: ",".join([f"{name}.jpg", *(str(int(kind == one)) for one in PETS)])  # noqa: E731
    table("d/labels.csv", f"image,{odd},dog,fox", one_hot)
    assert labels() == {name: odd if kind == "cat" else kind for name, kind in IDS}


@pytest.mark.parametrize("word", ["NA", "nan", "NULL", "None", "\\N"])
def test_a_missing_value_is_no_class_unless_the_user_says_so(word):
    images_in("d")
    table("d/labels.csv", "image,label", lambda name, kind: f"{name}.jpg,{word if name == 'd01' else kind}")
    with pytest.raises(BadInputError, match=r"labels.csv:7: the label is missing"):
        labels()
    assert labels("d", "data.table.missing=[]")["d01"] == word


def test_a_list_of_many_columns_is_a_table():
    images_in("d")
    row = lambda name, kind: f"{name} {PETS.index(kind) + 1} {1 + (kind == 'cat')}"  # noqa: E731
    table("d/list.txt", "#Image CLASS-ID BREED ID", row)
    with pytest.raises(BadInputError, match=r"label_column=2 .*\n.*label_column=3 "):
        labels()
    assert labels("d", "data.table.label_column=2") == {name: str(PETS.index(kind) + 1) for name, kind in IDS}


def test_a_count_above_a_list_is_no_image():
    ids = [(f"{number:06}", number) for number in range(1, 13)]
    images_in("d", ids)
    table("d/attr.txt", "12\nBald Hat ", lambda name, n: f"{name}.jpg {n % 2 * 2 - 1:2} {1 if n > 6 else -1:2}", ids)
    assert labels() == {name: " ".join(["Bald"] * (n % 2) + ["Hat"] * (n > 6)) for name, n in ids}


def label_studio(name, kind):
    def answer(choice):
        return [{"result": [{"type": "choices", "value": {"choices": [choice]}}]}]

    image = {"image": f"/data/upload/1/8f3a2b1c-{name}.jpg"}
    return {"id": name, "data": image, "annotations": answer(kind), "predictions": answer("owl")}


def labelbox(name, kind):
    answers = [{"annotations": {"classifications": [{"name": "kind", "radio_answer": {"name": kind}}]}}]
    return {"data_row": {"external_id": f"{name}.jpg"}, "projects": {"p1": {"labels": answers}}}


TAGS = "".join(f'<image name="{name}.jpg"><tag label="{kind}"/></image>' for name, kind in IDS)
EXPORTS = {
    "studio.json": json.dumps([label_studio(*one) for one in IDS]),
    "labelbox.ndjson": "\n".join(json.dumps(labelbox(*one)) for one in IDS),
    "cvat.xml": f"<annotations>{TAGS}</annotations>",
    "coco.json": json.dumps(
        {
            "images": [{"id": at, "file_name": f"{name}.jpg"} for at, (name, _) in enumerate(IDS)],
            "annotations": [{"image_id": at, "category_id": PETS.index(kind)} for at, (_, kind) in enumerate(IDS)],
            "categories": [{"id": at, "name": kind} for at, kind in enumerate(PETS)],
        }
    ),
    "fiftyone.json": json.dumps({"classes": PETS, "labels": {name: PETS.index(kind) for name, kind in IDS}}),
    "by_class.json": json.dumps({kind: [f"{name}.jpg" for name, own in IDS if own == kind] for kind in PETS}),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_the_label_is_read_out_of_a_labelling_tools_export(name):
    images_in("d/data")
    Path("d", name).write_text(EXPORTS[name])
    assert labels() == dict(IDS)


@pytest.mark.parametrize(("kind", "name"), [("zip", "d.zip"), ("gztar", "d.tar.gz")])
def test_an_archive_is_read_as_its_folder_is(kind, name):
    classes_in("d/train", "d/test")
    shutil.make_archive("d", kind, base_dir="d")
    shutil.rmtree("d")
    assert sources(name) == [f"{name}/d/train", None, f"{name}/d/test"]
    assert tuple(open_dataset(Path(name, "d/train")).classes) == PETS
    assert [path.name for path in Path().iterdir()] == [name]


def test_a_replaced_archive_is_unpacked_again_and_a_cut_one_is_named():
    for classes in (PETS, ("ant", "bee")):
        with zipfile.ZipFile("d.zip", "w") as archive:
            for name in classes:
                archive.writestr(f"{name}/{name}.jpg", "")
        assert tuple(labels("d.zip")) == classes
    Path("d.zip").write_bytes(Path("d.zip").read_bytes()[:-30])
    with pytest.raises(BadInputError, match=r"d.zip cannot be unpacked"):
        labels("d.zip")


def test_an_archive_writes_nothing_outside_the_cache(tmp_path):
    table("labels.csv", "image,label")
    with tarfile.open("d.tar", "w") as archive:
        archive.add("labels.csv")
        archive.add("labels.csv", "../" * 30 + str(tmp_path / "escaped.csv"))
    with pytest.raises(BadInputError, match="cannot be unpacked"):
        labels("d.tar")
    assert not (tmp_path / "escaped.csv").exists()


def test_a_key_of_thousands_of_parts_is_refused():
    with pytest.raises(BadInputError, match="parts"):
        data_with(".".join("a" * 3000) + "=1")


def test_folders_of_absurd_depth_are_refused():
    classes_in("d")
    deep = Path("d/cat")
    for _ in range(1100):
        (deep := deep / "a").mkdir()
    try:
        with pytest.raises(BadInputError, match="deep"):
            labels()
    finally:
        for _ in range(1100):  # `rmtree` recurses
            deep.rmdir()
            deep = deep.parent
