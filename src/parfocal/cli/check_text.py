"""What `check` found, as text for people."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from parfocal.core.messages import columns

if TYPE_CHECKING:
    from parfocal.api.check import CheckResult, SplitSummary

_MOST_CLASSES_SHOWN = 30
_MOST_FINDINGS_SHOWN = 10
_MOST_COPIES_SHOWN = 4


def audit(result: CheckResult) -> str:
    conflicts, similar = (
        [[f"{one.path} ({one.label})" if one.label else one.path for one in group] for group in groups]
        for groups in (result.conflicts, result.similar)
    )
    findings = {
        "Unreadable": [f"{one.path}: {one.cause}" for one in result.unreadable],
        "In both training and validation" + " or test" * ("test" in result.splits): list(map(_copies, result.shared)),
        "Under two labels": list(map(_copies, conflicts)),
        "Repeated within a split": list(map(_copies, result.duplicates)),
        "Alike: bursts, frames or altered copies": list(map(_copies, similar)),
        "Not scored, as they belong with images of an earlier split": result.left_out,
    }
    if result.suspect_labels is not None:
        findings["Suspect labels"] = [
            f"{one.path}: {one.label} may be {one.suggested} ({one.score:.2f})" for one in result.suspect_labels
        ]
    parts = [_splits(result.splits), _classes(result.splits), "\n".join(_findings(findings))]
    if result.groups < result.splits["train"].samples:
        reasons = " and by ".join([*result.grouped_by, *["near-duplicates"] * bool(similar or result.duplicates)])
        parts.append(f"The training images form {result.groups:,} groups, which no split parts, by {reasons}.")
    if result.written:
        parts.append(f"Wrote {' and '.join(map(str, result.written))}.")
    elif result.suspect_labels:
        parts.append("To review them with thumbnails, add -o review.csv.")
    return "\n\n".join(filter(None, [*parts, result.refusal and f"Training would stop: {result.refusal}"]))


def _splits(splits: dict[str, SplitSummary]) -> str:
    rows = [("split", "images", "classes", "smallest", "median", "largest")]
    for name, split in splits.items():
        sizes = (split.sizes.smallest, split.sizes.median, split.sizes.largest) if split.sizes else ()
        shown = [f"{width}×{height}" for width, height in sizes] or ["-"] * 3
        rows.append((name, f"{split.samples:,}", f"{len(split.class_counts):,}", shown[0], shown[1], shown[2]))
    return columns(rows)


def _classes(splits: dict[str, SplitSummary]) -> str:
    counts = [split.class_counts for split in splits.values()]
    names = list(dict.fromkeys(name for own in counts for name in own))
    rows = [["class", *splits]]
    if hidden := max(0, len(names) - _MOST_CLASSES_SHOWN):
        names.sort(key=lambda name: counts[0].get(name, 0), reverse=True)
        del names[_MOST_CLASSES_SHOWN // 2 : -_MOST_CLASSES_SHOWN // 2]
    rows += [[name, *(f"{own.get(name, 0):,}" for own in counts)] for name in names]
    if hidden:
        rows.insert(1 + _MOST_CLASSES_SHOWN // 2, [f"({hidden:,} more)", *[""] * len(counts)])
    return columns(rows) if names else ""


def _findings(findings: dict[str, list[str]]) -> Iterator[str]:
    for title, lines in findings.items():
        yield f"{title}: {f'{len(lines):,}' if lines else 'none'}"
        yield from (f"  {line}" for line in lines[:_MOST_FINDINGS_SHOWN])
        if len(lines) > _MOST_FINDINGS_SHOWN:
            yield f"  and {len(lines) - _MOST_FINDINGS_SHOWN:,} more, which --json lists"


def _copies(group: Sequence[str]) -> str:
    more = [f"{len(group) - _MOST_COPIES_SHOWN:,} more"] if len(group) > _MOST_COPIES_SHOWN else []
    return "\n    = ".join([*group[:_MOST_COPIES_SHOWN], *more])
