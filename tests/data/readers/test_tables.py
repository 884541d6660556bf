"""Label tables as people save them. The readers look only at the files' names, so the images here are empty."""

import csv
import io
import json
import os
import re
from pathlib import Path

import openpyxl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from parfocal import BadInputError
from parfocal.config.loader import load_recipe
from parfocal.data.readers.tables import grids
from parfocal.data.splits.locator import locate_splits
from parfocal.data.splits.reader import open_split
from parfocal.data.splits.task_data import task_data

FILES = ["a b/one.jpg", "c/two.png", "c/é.jpg", "c/007.jpg", "0.jpg", "1.jpg", "2.jpg"]
CLEAN = [("a b/one.jpg", "sea lion"), ("c/two.png", "café"), ("c/é.jpg", "1"), ("c/007.jpg", "1")]
SEVERAL = [("a b/one.jpg", "cat"), ("c/two.png", "cat", "dog"), ("c/é.jpg", "dog"), ("c/007.jpg",)]
ROWS = "a b/one.jpg,sea lion\nc/two.png,café\nc/é.jpg,1\nc/007.jpg,1\n"
in_one_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture(autouse=True)
def _files(_in_own_folder):
    for name in FILES:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()


def entries(images):
    flags = images.all_labels().flags(len(images.classes))
    return [
        (os.path.relpath(images.name(index)), *(name for name, has in zip(images.classes, row, strict=True) if has))
        for index, row in enumerate(flags)
    ]


def opened(name, content, *overrides, encoding="utf-8", needs_labels=True):
    if content is not None:
        Path(name).write_bytes(content.encode(encoding))
    return open_split(name, load_recipe("synthetic", overrides).data, (8, 8), needs_labels=needs_labels)


def read(*arguments, **options):
    return entries(opened(*arguments, **options))


def write_workbook(name, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(name)


def with_column(title, *values):
    rows = (f"{value},{row}" for value, row in zip(values, ROWS.splitlines(), strict=True))
    return "\n".join([f"{title},Foto,Tier", *rows])


UNTIDY = {
    "clean": "path,label\n" + ROWS,
    "no header": ROWS,
    "unknown names": "Foto,Tier\n" + ROWS,
    "semicolons": "sep=;\npath;label;\n" + ROWS.replace(",", ";") + ";;\n",
    "tabs": "File Name\tCLASS \n" + ROWS.replace(",", "\t"),
    "spaces": "path label\n" + ROWS.replace(",", " "),
    "title": "Animals, by Ann\nFile,labels.csv\n\npath,label\n" + ROWS,
    "title and no header": "Animals of 2024\n" + ROWS,
    "empty rows": "\n\npath,label\n,\n" + ROWS.replace("\n", "\n  \n"),
    "stray spaces": " path , label \n" + ROWS.replace(",", " , ").replace("sea lion", "sea\xa0 lion "),
    "quoted": '"path","label"\n' + re.sub(r"[^,\n]+", r'"\g<0>"', ROWS),
    "backslashes": ROWS.replace("/", "\\"),
    "ids": "id,label\n" + re.sub(r"\.(jpg|png)", "", ROWS),
    "ids and no header": re.sub(r"\.(jpg|png)", "", ROWS).replace("007", "7.0"),
    "other case": ROWS.replace("one.jpg", "ONE.JPG"),
    "numbers": ROWS.replace("é.jpg,1", "é.jpg,1.0").replace("7.jpg,1", "7.jpg,1.000e+00"),
    "labels first": "label,path\n" + re.sub(r"(.*),(.*)", r"\2,\1", ROWS),
    "pandas index": with_column("", 0, 1, 2, 3),
    "row numbers": with_column("Nr", 1, 2, 3, 4),
    "measurements": with_column("Masse", 1.5, 2, 0.25, 3.5),
    "notes of two lines": with_column("Notes", '"one,\ntwo"', "", "", ""),
    "two files joined": "path,label\n" + ROWS.replace("c/é", "path,label\nc/é"),
    "comments": "```\n# 0.jpg,cat\n" + ROWS + "# the end\n```",
}


@pytest.mark.parametrize("name", ["labels.csv", "labels.txt"])
@pytest.mark.parametrize("text", UNTIDY.values(), ids=UNTIDY)
def test_an_untidy_table_gives_what_the_clean_one_does(name, text):
    assert read(name, text) == CLEAN
    assert opened(name, None).fingerprint() == opened("clean.csv", ROWS).fingerprint()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_byte_order_mark_decides_and_else_the_key(encoding):
    text = f"path,label\n{ROWS}".replace("\n", "\r\n")
    assert read("labels.csv", text, "data.encoding=Windows-1252", encoding=encoding) == CLEAN


@pytest.mark.parametrize(("encoding", "label"), [("cp1251", "ирис"), ("gbk", "玫瑰"), ("cp1252", "café")])
def test_an_encoding_is_never_guessed(encoding, label):
    with pytest.raises(BadInputError, match=r"t.csv:2: this line is not utf-8 text.*data.encoding.*CSV UTF-8"):
        read("t.csv", f"0.jpg,a\n1.jpg,{label}", encoding=encoding)
    assert read("t.csv", None, f"data.encoding={encoding}") == [("0.jpg", "a"), ("1.jpg", label)]


def test_json_lines_and_workbooks():
    records = [{"label": 1.0 if label == "1" else label, "file_name": path, "width": 3} for path, label in CLEAN]
    assert read("labels.jsonl", "\n\n".join(map(json.dumps, records))) == CLEAN
    assert read("labels.json", json.dumps(records, indent=2)) == CLEAN
    rows = [["Animals"], [], [None, "Image", "Label"], *([None, one["file_name"], one["label"]] for one in records)]
    write_workbook("labels.XLSX", About=[["Made in May"]], Labels=rows)
    assert read("labels.XLSX", None) == CLEAN
    write_workbook("two.xlsx", train=rows, val=rows[:4])
    with pytest.raises(BadInputError, match=r"several sheets: train, val\. Name one in data\.table\.sheet"):
        read("two.xlsx", None)
    assert read("two.xlsx", None, "data.table.sheet=Val") == CLEAN[:1]


def test_labels_that_could_be_ids_are_still_labels():
    assert read("t.csv", "0,1\n1,1\n2,0") == [("0.jpg", "1"), ("1.jpg", "1"), ("2.jpg", "0")]
    assert read("t.csv", "label,id\n1,0\n0,1") == [("0.jpg", "1"), ("1.jpg", "0")]


def test_columns_are_named_by_title_or_number():
    text = "photo,mask,kind,colour\n0.jpg,1.jpg,cat,red\n1.jpg,2.jpg,dog,blue"
    assert read("t.csv", text, "data.table.label_column=Colour") == [("0.jpg", "red"), ("1.jpg", "blue")]
    by_number = ["data.table.image_column=2", "data.table.label_column=3"]
    assert read("t.csv", text, *by_number) == [("1.jpg", "cat"), ("2.jpg", "dog")]
    assert read("t.csv", text, "data.table.image_column=mask", by_number[1]) == [("1.jpg", "cat"), ("2.jpg", "dog")]
    with pytest.raises(BadInputError, match=r"no column 'color'.*Did you mean 'colour'"):
        read("t.csv", text, "data.table.label_column=color")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", "path,kind,colour\n0.jpg,cat,red", r"label_column=kind +\('kind': cat\)\n.*label_column=colour"),
        ("t.csv", "path,label,class\n0.jpg,a,x\n1.jpg,a,y\n2.jpg,b,y", r"column=label .*\n.*column=class"),
        ("t.csv", "0.jpg,cat,red", r"label_column=2 +\(column 2: cat\)"),
        ("t.csv", "a,b,label\n0.jpg,1.jpg,x", r"the columns 1, 2 all name images"),
        ("t.csv", "path,a,b\n0.jpg,1,0\n1.jpg,0,?\n2.jpg,0,1", r"t.csv:3 has '\?' in the place of 1 or 0"),
        ("t.csv", "path\n0.jpg", r"t.csv:2: expected a label beside '0.jpg'"),
        ("t.csv", "path,label\n0.jpg,a\n1.jpg,", r"t.csv:3: the label is missing"),
        ("t.csv", "path,label\n0.jpg,a\n,b", r"t.csv:3: 'path' is empty"),
        ("t.csv", "path,label\n0.jpg,#REF!", r"t.csv:2: the label #REF! is a spreadsheet's error"),
        ("t.csv", "path,label\n0.jpg,a\n1.jpg,b,c", r"t.csv:3: the row has more cells"),
        ("t.csv", 'path,label\n0.jpg,"a\n1.jpg,b\n2.jpg,c', r"t.csv:2: a quote opens here"),
        ("t.csv", "gone.jpg,a\n0.jpg,b", r"t.csv:1: there is no image 'gone.jpg'"),
        ("t.csv", "9,a\n0,b\n1,c", r"t.csv:1: there is no image '9'"),
        ("t.csv", "c/gone,a\nc/two,a", r"t.csv:1: there is no image 'c/gone'"),
        ("t.csv", "Foto,Tier\nx,a", r"t.csv:2: nothing in 'x \| a' names an image"),
        ("t.csv", "path,label\n", "lists no images"),
        ("t.jsonl", '{"path": "0.jpg", "label": "a"}\n{"path": ', r"t.jsonl:2: not valid JSON"),
        ("t.jsonl", '{"path": "0.jpg", "label": "a"}\n3', r"t.jsonl:2: expected an object"),
        ("t.jsonl", '{"k": "gone", "v": "a"}\n{"k": "0", "v": "b"}', r"t.jsonl:1: there is no image 'gone'"),
        ("t.xlsx", ROWS, "cannot be read as a workbook"),
        ("t.xls", ROWS, r"Save it as \.xlsx or \.csv"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(name, text, message):
    with pytest.raises(BadInputError, match=message):
        read(name, text)


def test_an_id_of_two_files_is_not_guessed_at():
    Path("0.png").touch()
    with pytest.raises(BadInputError, match=r"t.csv:2: '0' could be any of 0.jpg, 0.png"):
        read("t.csv", "id,label\n0,a")


def test_rows_beyond_the_first_are_read_across_blocks_and_a_line_has_a_limit(monkeypatch):
    monkeypatch.setattr(grids, "LONGEST_LINE", 50)
    assert read("t.csv", ROWS * 100) == CLEAN * 100
    with pytest.raises(BadInputError, match=r"t.csv:401: the line is longer than 50"):
        read("t.csv", ROWS * 100 + "0.jpg," + "x" * 50)


def test_labels_that_look_alike_are_reported(messages):
    labels = ["Cat", "cat", "café", "cafe\u0301", "sea lion", "sea  lion", "sealion"]
    images = opened("t.csv", "\n".join(f"{file},{label}" for file, label in zip(FILES, labels, strict=True)))
    assert images.classes == ("Cat", "café", "cat", "sea lion", "sealion")
    assert messages[0].endswith(r"one class: 'caf\xe9' / 'cafe\u0301', 'sea lion' / 'sea  lion'.")
    assert "separate classes: 'Cat' / 'cat', 'sea lion' / 'sealion'." in messages[1]


def test_an_image_under_two_labels_is_pointed_out(messages):
    assert len(read("t.csv", "path,label,split\n0.jpg,a,train\n0.jpg,b,test")) == 2
    assert "under more than one label: 0.jpg" in messages[0]


def _filled(template, *cells):
    return "\n".join(template.format(file, cell) for (file, *_), cell in zip(SEVERAL, cells, strict=True))


@pytest.mark.parametrize(
    ("name", "text", "overrides"),
    [
        ("t.csv", _filled("{},{}", "cat", "dog; cat", "dog", ""), []),
        ("t.csv", "image,tags\n" + _filled('{},"{}"', "cat", "cat,dog", "dog", ""), []),
        ("t.csv", _filled('{},"{}"', "['cat']", "['cat', 'dog']", "['dog']", "[]"), []),
        ("t.csv", "image,cat,dog\n" + _filled("{},{}", "1,0", "1.0,TRUE", "-1,x", "0,"), []),
        ("t.csv", "image,a,b\n" + _filled("{},{}", "cat,", "dog,cat", ",dog", ","), ["data.table.label_column=[a, b]"]),
        ("t.jsonl", _filled('{{"path": "{}", "labels": {}}}', '["cat"]', '["dog", "cat"]', '"dog"', "[]"), []),
        ("t.csv", _filled("{},{}", "cat", "cat dog", "dog", ""), ["data.multi_label=true"]),
        ("t.csv", _filled("{},{}", "cat", "cat,dog", "dog", ""), ["data.multi_label=true"]),
        ("t.csv", _filled("{},{}", "cat", "cat", "dog", "") + "\nc/two.png,dog", ["data.multi_label=true"]),
        ("t.txt", _filled("{} {}", "cat", "cat,dog", "dog", ""), ["data.multi_label=true"]),
    ],
)
def test_the_ways_to_give_several_labels(name, text, overrides):
    assert read(name, text, *overrides) == SEVERAL
    assert read(name, text, *overrides, "data.multi_label=true") == SEVERAL  # as a resume reads it


def test_numbered_labels_and_flags_in_a_list(messages):
    expected = [("0.jpg", "0", "10"), ("1.jpg", "2")]
    assert read("t.txt", "0.jpg 10,0\n1.jpg 2", "data.multi_label=true") == expected
    assert read("t.txt", "0.jpg 1,0,1\n1.jpg 0,1,0", "data.multi_label=true") == [("0.jpg", "0", "2"), ("1.jpg", "1")]
    assert read("t.txt", "0.jpg 1,2\n1.jpg 2\n2.jpg 1")[0] == ("0.jpg", "1,2")
    assert "set data.multi_label=true" in messages[0]


def test_one_label_may_hold_commas_and_spaces_or_be_a_column(messages):
    names = [("0.jpg", "tench, Tinca tinca"), ("1.jpg", "sea lion"), ("2.jpg", "sea otter")]
    assert (read("t.csv", "\n".join(f'{file},"{name}"' for file, name in names)), messages) == (names, [])
    assert read("t.csv", "1.jpg,sea lion\n2.jpg,sea otter", "data.multi_label=true") == names[1:]
    one_hot = opened("t.csv", "image,cat,dog\n0,1,0\n1,0,1")
    assert (entries(one_hot), one_hot.label_sets) == ([("0.jpg", "cat"), ("1.jpg", "dog")], None)
    with pytest.raises(BadInputError, match=r"t.csv:2: the image has several labels \(cat, dog\)"):
        read("t.csv", "image,cat,dog\n0,1,1", "data.multi_label=false")


def test_labels_may_be_absent_where_none_are_needed():
    for text in ("0.jpg\n1.jpg", "path,label\n0.jpg,a\n1.jpg,"):
        assert read("t.csv", text, needs_labels=False) == [("0.jpg", ""), ("1.jpg", "")]
    assert read("t.csv", ROWS, needs_labels=False) == CLEAN


def test_a_folder_with_two_tables_and_validation_that_follows_training():
    Path("train.csv").write_text(_filled("{},{}", "cat", "dog;cat", "dog", ""), "utf-8")
    Path("val.tsv").write_text("0.jpg\tdog\n1.jpg\t")
    recipe = load_recipe(".")
    splits = task_data(recipe.changed(data=locate_splits(recipe)), (8, 8)).open()
    assert (entries(splits.train), entries(splits.val["val"])) == (SEVERAL, [("0.jpg", "dog"), ("1.jpg",)])


@in_one_folder
@given(
    rows=st.lists(
        st.tuples(st.sampled_from(FILES), st.from_regex(r"[k-mé=<\"]([a-zé,\"' ]{0,5}[k-m])?", fullmatch=True)),
        min_size=1,
        unique_by=lambda row: row[0],
    ),
    delimiter=st.sampled_from(",;\t|"),
    above=st.sampled_from([[], [["path", "label"]], [["My table"], [], ["Image ", "CLASS"]]]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ending=st.sampled_from(["\n", "\r\n", "\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    step=st.sampled_from([1, -1]),
    spell=st.sampled_from([str, lambda path: path[:-4], lambda path: path.replace("/", "\\")]),
)
def test_any_table_reads_back_as_it_was_written(rows, delimiter, above, quoting, ending, encoding, step, spell):
    text = io.StringIO()
    cells = [*above, *([spell(path), label] for path, label in rows)]
    csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator=ending).writerows(
        row[::step] for row in cells
    )
    expected = [(path, " ".join(label.split())) for path, label in rows]
    assert read("t.csv", text.getvalue(), "data.multi_label=false", encoding=encoding) == expected


@in_one_folder
@given(
    st.lists(st.sampled_from([*FILES, *'01,,;\t\n\n\n "#[]{}:²', "path", "label", "1e+99", "\\ud800", "9" * 5000])),
    st.sampled_from(["t.csv", "t.txt", "t.jsonl"]),
    st.sampled_from(["auto", "true"]),
)
def test_any_text_is_read_or_explained(pieces, name, multi_label):
    try:
        found = read(name, "".join(pieces), f"data.multi_label={multi_label}")
    except BadInputError as error:
        found = str(error)
    assert name in found if isinstance(found, str) else {path for path, *_ in found} <= set(FILES)
