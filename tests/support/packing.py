"""Writing images into the layouts that hold many to a file."""

import io
import json
import struct
import tarfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
from PIL import Image

RECORD_MAGIC = struct.pack("<I", 0xCED7230A)


def encoded(grey, size=(3, 2), kind="PNG"):
    file = io.BytesIO()
    Image.new("L", size, grey).save(file, kind)
    return file.getvalue()


def write_tar(path, entries, form=tarfile.PAX_FORMAT):
    """Each value is bytes, a text, or a link as (its type, its target). A list of pairs may repeat a name."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    compression = {".tar": "", ".tgz": "gz"}.get(Path(path).suffix, Path(path).suffix[1:])
    with tarfile.open(path, f"w:{compression}", format=form) as archive:
        for name, value in entries.items() if isinstance(entries, dict) else entries:
            member, data = tarfile.TarInfo(name), value.encode() if isinstance(value, str) else value
            if isinstance(value, tuple):
                (member.type, member.linkname), data = value, b""
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return Path(path)


def write_parquet(path, columns, class_names=None, features=None):
    """`class_names` maps columns to their names, as Hugging Face's `ClassLabel` does."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    features = features or {key: {"names": names, "_type": "ClassLabel"} for key, names in (class_names or {}).items()}
    table = pyarrow.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    pyarrow.parquet.write_table(table, path, row_group_size=4)
    return Path(path)


def pack(folder, pattern, shards=2):
    """Class folders as shards, such as `d/train-{}.tar`. Labels are numbers, and their names are stated."""
    files, classes = sorted(Path(folder).glob("*/*")), sorted(path.name for path in Path(folder).iterdir())
    each = -(-len(files) // shards)
    for number in range(shards):
        own, path = files[number * each : (number + 1) * each], Path(pattern.format(number))
        labels = [classes.index(file.parent.name) for file in own]
        if path.suffix == ".parquet":
            images = [{"bytes": file.read_bytes(), "path": file.name} for file in own]
            write_parquet(path, {"image": images, "label": labels}, {"label": classes})
        else:
            entries = {}
            for key, (file, label) in enumerate(zip(own, labels, strict=True)):
                entries |= {f"{key:04d}.cls": str(label), f"{key:04d}{file.suffix}": file.read_bytes()}
            write_tar(path, entries).with_name("classes.txt").write_text("\n".join(classes))


def write_records(payloads):
    """As MXNet does: a payload is cut wherever the magic number lies on a boundary of four bytes."""
    Path("rec").mkdir(exist_ok=True)
    data, index = b"", ""
    for key, payload in enumerate(payloads):
        index += f"{key}\t{len(data)}\n"
        cuts = [place for place in range(0, len(payload), 4) if payload[place : place + 4] == RECORD_MAGIC]
        parts = [payload[start + 4 : end] for start, end in zip([-4, *cuts], [*cuts, None], strict=True)]
        for kind, part in zip([1, *[2] * (len(cuts) - 1), 3] if cuts else [0], parts, strict=True):
            data += RECORD_MAGIC + struct.pack("<I", kind << 29 | len(part)) + part + bytes(-len(part) % 4)
    Path("rec/train.rec").write_bytes(data)
    Path("rec/train.idx").write_text(index)


def record(labels, image=b""):
    if isinstance(labels, list):
        return struct.pack(f"<IfQQ{len(labels)}f", len(labels), 0, 0, 0, *labels) + image
    return struct.pack("<IfQQ", 0, labels, 0, 0) + image


def idx_bytes(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.astype("u1").tobytes()
