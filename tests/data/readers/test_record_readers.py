"""Whatever is written is read back, and whatever damage is done ends in a message."""

import gzip
import pickle
import struct
import tarfile
import tracemalloc
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from parfocal import BadInputError
from parfocal.data import stores
from parfocal.data.readers import open_dataset
from parfocal.tasks.recognize.data.pair_pickles import read_pair_pickle

from support.packing import RECORD_MAGIC, encoded, idx_bytes, record, write_records, write_tar

IMAGES, LABELS = Path("train-images-idx3-ubyte"), Path("train-labels-idx1-ubyte")

rows = st.lists(st.just(RECORD_MAGIC) | st.binary(min_size=1, max_size=6), min_size=1, max_size=8).map(b"".join)
samples = st.lists(st.tuples(rows, st.integers(0, 2**24 - 1)), min_size=1, max_size=5)
damage = st.lists(
    st.tuples(st.integers(0, 9999), st.integers(0, 5) | st.just(10**6), st.binary(max_size=4) | st.just(b"\xff" * 4)),
    min_size=1,
    max_size=3,
)


def pgm(row):
    """An image of these very bytes, which start on a boundary of four."""
    return b"P5 %04d 001 255\n" % len(row) + row


def read_back(images):
    return [(images.open(i).tobytes(), int(images.classes[images.label(i)])) for i in range(len(images))]


def read_all(path):
    images = read_pair_pickle(path) if path.suffix == ".bin" else open_dataset(path)
    for index in range(len(images)):
        assert 0 <= images.label(index) < len(images.classes)
        with suppress(OSError, ValueError, SyntaxError):  # one more unreadable image
            images.open(index).load()


@given(samples, st.booleans(), st.randoms())
def test_recordio_reads_back(samples, has_header, random):
    records = [record([label, 5] if has_header else label, pgm(row)) for row, label in samples]
    write_records([record([len(records) + 1, 0]), *records, record([1, 2])] if has_header else records)
    lines = Path("rec/train.idx").read_text().splitlines()
    random.shuffle(lines)
    Path("rec/train.idx").write_text("\r\n".join(lines))
    assert read_back(open_dataset(Path("rec/train.rec"))) == samples


def test_a_first_record_with_a_list_of_labels_and_an_image_is_no_header():
    write_records([record([label], pgm(bytes([label]))) for label in (2, 0, 1)])
    assert read_back(open_dataset(Path("rec/train.rec"))) == [(b"\2", 2), (b"\0", 0), (b"\1", 1)]
    write_records([record(labels, pgm(b"a")) for labels in ([1, 0, 0], [0, 1, 1])])
    with pytest.raises(BadInputError, match="several labels"):
        open_dataset(Path("rec/train.rec"))


def test_a_fraction_in_recordio_is_not_rounded_to_a_class():
    write_records([record(label, pgm(b"a")) for label in (0.1, 2, -1)])
    images = open_dataset(Path("rec/train.rec"))
    assert [images.classes[label] for label in images.labels] == ["0.1", "2", "-1"]
    with pytest.raises(BadInputError, match=r"the label 0\.1\d* is not one of the 3 classes"):
        open_dataset(Path("rec/train.rec"), class_count=3)


@given(
    samples,
    st.text(st.characters(codec="utf-8", categories=["L", "Zs"]), max_size=120),
    st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
    st.sampled_from(["d.tar", "d.tar.gz"]),
)
def test_a_tar_reads_back(samples, prefix, form, name):
    entries = {f"{prefix}{key}.pgm": pgm(row) for key, (row, _) in enumerate(samples)}
    entries |= {f"{prefix}{key}.cls": str(label) for key, (_, label) in enumerate(samples)}
    images = open_dataset(write_tar(name, entries, form))
    assert (read_back(images), images.name(0)) == (samples, f"{name}#{prefix}0.pgm")


@given(arrays(np.uint8, array_shapes(min_dims=3, max_dims=3)), st.sampled_from([bytes, gzip.compress]))
def test_idx_reads_back(pixels, compress):
    IMAGES.write_bytes(compress(idx_bytes(pixels)))
    LABELS.write_bytes(compress(idx_bytes(pixels[:, 0, 0])))
    images = open_dataset(IMAGES)
    assert read_back(images) == [(image.tobytes(), image[0, 0]) for image in pixels]
    assert images.open(0).size == pixels.shape[:0:-1]


@given(st.lists(st.tuples(rows, rows), min_size=2, max_size=5), st.integers(3, 5))
def test_a_bin_reads_back(pairs, protocol):
    same = [number % 2 == 0 for number in range(len(pairs))]
    Path("d.bin").write_bytes(pickle.dumps(([pgm(row) for pair in pairs for row in pair], same), protocol))
    images = read_pair_pickle(Path("d.bin"))
    assert [tuple(images.open(index).tobytes() for index in pair) for pair in images.pairs] == pairs
    assert images.same.tolist() == same


def write_each_layout():
    """Each file that may be damaged, with the one that is opened."""
    write_records([record([3, 4]), record(1, pgm(RECORD_MAGIC * 2)), record([0, 1], encoded(1))])
    Path("rec/property").write_text("2,112,112")
    write_tar("d.tar", {"é.pgm": pgm(b"a"), "é.cls": "1", "b.pgm": (tarfile.LNKTYPE, "é.pgm"), "b.json": '{"cls": 0}'})
    IMAGES.write_bytes(idx_bytes(np.ones((2, 2, 3))))
    LABELS.write_bytes(gzip.compress(idx_bytes(np.arange(2)), mtime=0))
    Path("d.bin").write_bytes(pickle.dumps(([pgm(bytes([grey])) for grey in range(4)], [True, False]), 3))
    records = dict.fromkeys(["rec/train.rec", "rec/train.idx", "rec/property"], "rec/train.rec")
    return records | {"d.tar": "d.tar", "d.bin": "d.bin", str(IMAGES): IMAGES, str(LABELS): IMAGES}


@pytest.mark.parametrize(
    "name", ["rec/train.rec", "rec/train.idx", "rec/property", "d.tar", "d.bin", str(IMAGES), str(LABELS)]
)
@given(damage=damage)
@example(damage=[(0, 10**6, b"")])
def test_damage_ends_in_a_message(name, damage):
    opened, data = Path(write_each_layout()[name]), bytearray(Path(name).read_bytes())
    for place, length, new in damage:
        start = place % (len(data.rstrip(b"\0")) + 1)
        data[start : start + length] = new
    Path(name).write_bytes(data)
    try:
        read_all(opened)
    except BadInputError as error:
        message = str(error)
    else:
        return
    assert opened.name in message or Path(name).name in message


@given(st.integers(0, 4095), st.booleans())
@example(2048, True)
@example(2048, False)
def test_a_tar_never_loses_samples_in_silence(place, is_cut):
    entries = {"a.pgm": pgm(b"a"), "a.cls": "1", "b.pgm": pgm(b"b"), "b.cls": "2"}
    data = bytearray(write_tar("d.tar", entries).read_bytes())
    header_name = place - place % 1024 + place % 100
    Path("d.tar").write_bytes(data[:place] if is_cut else data[:header_name] + b"?" + data[header_name + 1 :])
    with pytest.raises(BadInputError, match=r"Cannot read d\.tar"):
        open_dataset(Path("d.tar"))


def tar_header(size, kind=tarfile.REGTYPE):
    member = tarfile.TarInfo("a.png")
    member.size, member.type = size, kind
    return member.tobuf(tarfile.GNU_FORMAT)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("d.tar", tar_header(2**40, tarfile.GNUTYPE_LONGNAME) + bytes(2048), "above the limit of 16 MB"),
        ("d.tar", tar_header(0) + tar_header(-512) + bytes(2048), "Cannot read d.tar"),
        ("d.tar", tar_header(2**80) + bytes(2048), "Cannot read d.tar"),
        ("d.bin", b"\x80\x02]r\x00\x00\x00\x04.", "damaged at offset 3"),
        (str(IMAGES), b"\0\0\x08\x03" + struct.pack(">3I", 0, 2**32 - 1, 2**32 - 1), "limit of 250,000,000 pixels"),
        (str(IMAGES), b"\0\0\x08\x03" + struct.pack(">3I", 2**32 - 1, 28, 28), "and 0 follow"),
        (str(IMAGES), gzip.compress(idx_bytes(np.ones((1, 1, 1)))) + gzip.compress(bytes(2**20)) * 99, "more follow"),
        ("rec/property", b"9" * 5000, "more classes than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_stated_size_is_refused_before_it_costs_memory(name, data, message):
    opened = Path(write_each_layout()[name])
    Path(name).write_bytes(data)
    tracemalloc.start()
    try:
        with pytest.raises(BadInputError, match=message):
            read_all(opened)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_a_record_above_the_limit_is_one_unreadable_image(monkeypatch):
    short, long = pgm(b"a"), pgm((RECORD_MAGIC + bytes(60)) * 2)
    write_records([record(0, short), record(0, long)])
    write_tar("d.tar", {"a.pgm": short, "a.cls": "0", "b.pgm": long, "b.cls": "0"})
    monkeypatch.setattr(stores, "LONGEST_RECORD", 100)
    for images in map(open_dataset, (Path("rec/train.rec"), Path("d.tar"))):
        assert images.open(0).tobytes() == b"a"
        with pytest.raises(OSError, match="above the limit"):
            images.open(1)
