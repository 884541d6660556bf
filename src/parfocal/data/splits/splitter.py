"""Dividing labelled images so that nothing that is scored has been trained on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from parfocal.config.recipe import Recipe
from parfocal.config.sections.data import SYNTHETIC
from parfocal.core.errors import BadInputError, some_of
from parfocal.core.messages import log
from parfocal.data.audit.components import components, links_of_equals
from parfocal.data.audit.duplicates import MOST_DECODED, Digests, Duplicates, covers_all, find_duplicates
from parfocal.data.audit.scan import Audit
from parfocal.data.dataset import Dataset, Indices, Mask
from parfocal.data.splits.assignment import HELD_OUT, TEST, TRAIN, Assignment, Lineage, Part
from parfocal.data.splits.groups import Grouping, find_groupings
from parfocal.data.splits.hold_out import Hashes, folds, hashes_of, hold_out, image_hashes


@dataclass(frozen=True)
class SampleGroups:
    """What belongs together among the images of some sets, numbered one set after another."""

    copies: Duplicates
    groupings: Sequence[Grouping]
    groups: Indices
    """For each image, the first of its group."""

    @classmethod
    def among(
        cls, sets: Sequence[Dataset], asked: str | bool, most_decoded: float = MOST_DECODED, audit: Audit | None = None
    ) -> "SampleGroups":
        count, trained = sum(map(len, sets)), len(sets[0])
        if asked is False or (asked == "auto" and sets[0].origin == SYNTHETIC):
            return cls(Duplicates(np.zeros(count, np.uint64), np.empty((0, 2), np.int64)), (), np.arange(count))
        candidates = find_groupings(sets, str(asked))
        if count > most_decoded:
            log.info(f"Of {count:,} images, only the paths are compared. `parfocal check` also compares the pixels.")
        copies = find_duplicates(sets, decoding=count <= most_decoded, audit=audit)
        groups, groupings = components(count, copies.links), list[Grouping]()
        for grouping in candidates:
            codes, members = grouping.column.codes, grouping.members
            if not grouping.is_certain and 2 * np.isin(codes[trained:], codes[:trained]).sum() > count - trained:
                codes = np.append(codes[:trained], codes[trained:] + codes.max() + 1)  # such as `1/` in each split
            joined = components(count, links_of_equals(groups), links_of_equals(codes, members))
            # Two kinds of group can chain everything together, as patients and scanners do.
            if not groupings or 2 * np.bincount(joined).max() <= count:
                groups, groupings = joined, [*groupings, grouping]
        return cls(copies, groupings, groups)

    def hashes(self, images: Dataset) -> Hashes:
        """For the first set: that of each image's group, which more images in the group seldom change."""
        hashes, groups = image_hashes(images), self.groups[: len(images)]
        for grouping in reversed(self.groupings):
            members = grouping.members[grouping.members < len(images)]
            hashes[members] = hashes_of(grouping.column.values)[grouping.column.codes[members]]
        # The lowest hash would hold large groups out more often, so its later digits pick the one that counts.
        order = np.lexsort((hashes * 2**20 % 1, groups))
        return hashes[order[np.searchsorted(groups[order], groups)]]

    def repeats(self, sets: Sequence[Dataset], *, has_test: bool) -> list[Mask]:
        """For each set but the first, its images that belong with training ones; for the test, with any other."""
        ends = np.cumsum([len(images) for images in sets])
        limits = [ends[0]] * (len(sets) - 1 - has_test) + ([ends[-2]] if has_test else [])
        return [own < limit for own, limit in zip(np.split(self.groups, ends[:-1])[1:], limits, strict=True)]

    def say(self, count: int) -> None:
        reasons = [grouping.title for grouping in self.groupings]
        if copied := len(np.unique(self.copies.links[self.copies.links.max(1) < count])):
            reasons.append(f"near-duplicates ({copied:,} are repeated, or nearly so)")
        if (groups := len(np.unique(self.groups[:count]))) < count:
            log.info(f"{count:,} images form {groups:,} groups, which no split parts, by {' and by '.join(reasons)}.")


def divide(
    train: Dataset,
    given: Mapping[str, Dataset],
    recipe: Recipe,
    lineage: Lineage,
    request: str,
    stratify: Callable[[Dataset, Indices], Dataset] = lambda images, _: images,
) -> Assignment:
    """`given` has the sets to score, by the recipe's key, with the test last."""
    sets, count, source = [train, *given.values()], len(train), train.fingerprint()
    ties = SampleGroups.among(sets, recipe.data.group)
    ties.say(count)
    ends = np.cumsum([len(images) for images in sets])[:-1]
    groups, digests = np.split(ties.groups, ends), np.split(ties.copies.digests, ends)
    barred = [lineage.barred(*pair) for pair in zip(sets, digests, strict=True)]
    train = stratify(train, groups[0])
    parts, leaks, trained = {}, dict[str, str](), np.ones(count, bool)

    def part(source: str, kept: Mask, groups: Indices) -> Part:
        return Part(source, kept, groups[kept] if len(np.unique(groups[kept])) < kept.sum() else None)

    if (fold := recipe.evaluate.fold) is not None:
        trained = _folds(train, ties, recipe.evaluate.folds or 0, barred[0]) != fold - 1
        parts[TEST] = part(source, ~trained, groups[0])
    elif recipe.evaluate.folds:
        _folds(train, ties, recipe.evaluate.folds, barred[0])
    if isinstance(fraction := recipe.data.val, float) and fraction:
        held, leak = _hold_out(train, trained, ties, fraction, barred[0], lineage)
        trained = trained & ~held
        parts |= {HELD_OUT: part(source, held, groups[0])} if held.any() else {}
        leaks |= {HELD_OUT: leak} if leak else {}
    for at, (name, again) in enumerate(zip(given, ties.repeats(sets, has_test=TEST in given), strict=True), 1):
        repeats = again | np.isin(groups[at], groups[at][barred[at]])
        kept, leaks[name] = _without_repeats(name, sets[at], repeats, digests[at], ties, lineage)
        parts[name] = part(sets[at].fingerprint(), kept, groups[at])
    trained_on = np.concatenate([digests[0][trained], *(seen.digests for seen in lineage.seen)])
    parts = {TRAIN: part(source, trained, groups[0])} | parts
    return Assignment(parts, request, leaks, np.setdiff1d(trained_on, np.zeros(1, np.uint64)), not barred[0].any())


def undivided(train: Dataset, given: Mapping[str, Dataset], _: Recipe, __: Lineage, request: str) -> Assignment:
    sets = {TRAIN: train, **given}
    return Assignment({name: Part(one.fingerprint(), np.ones(len(one), bool)) for name, one in sets.items()}, request)


def _folds(train: Dataset, ties: SampleGroups, count: int, barred: Mask) -> Indices:
    found = folds(train.labels, ties.groups[: len(train)], ties.hashes(train), count, barred)
    if found.max() < count - 1:
        raise BadInputError(
            f"evaluate.folds is {count}, and only {found.max() + 1} groups of {train.origin} can be left out: "
            "a class's only group cannot, nor can images that the starting weights were trained on."
        )
    return found


def _hold_out(
    train: Dataset, among: Mask, ties: SampleGroups, fraction: float, barred: Mask, lineage: Lineage
) -> tuple[Mask, str]:
    """The images, and why their score says nothing of new ones, if so."""
    count, leak = len(train), ""
    groups, hashes, nothing = ties.groups[:count], ties.hashes(train), np.zeros(count, bool)

    def drawn(groups: Indices, hashes: Hashes, barred: Mask) -> Mask:
        held = nothing.copy()
        held[among] = hold_out(train.labels[among], groups[among], hashes[among], fraction, barred[among])
        return held

    if not (held := drawn(groups, hashes, barred)).any():
        # A hold-out that leaks still tells a run that has diverged from one that has not.
        if (held := drawn(groups, hashes, nothing)).any():
            leak = f"{lineage.origins} was trained on the held-out images"
        elif (held := drawn(np.arange(count), image_hashes(train), nothing)).any():
            leak = "the images of each class are all of one group, so the held-out ones are like those trained on"
        else:
            log.warning("Each class has one image, so none can be held out, and there is no validation.")
    elif barred.any():
        log.info(f"{lineage.origins} was trained on {barred.sum():,} of the images, so none of those is held out.")
    if leak:
        log.warning(f"The run has no estimate: {leak}. Name other images in data.val.")
    elif held.any() and (lacking := np.flatnonzero(np.bincount(train.labels, held) == 0)).size:
        names = [repr(train.classes[label]) for label in np.intersect1d(lacking, train.labels)]
        if names and train.label_sets is None:
            log.warning(
                f"No image of {some_of(names)} can be held out without parting a group or leaving none to train on. "
                "They are all trained on, and the scores leave them out."
            )
    return held, leak


def _without_repeats(
    name: str, images: Dataset, repeats: Mask, digests: Digests, ties: SampleGroups, lineage: Lineage
) -> tuple[Mask, str]:
    if not repeats.any():
        return ~repeats, ""
    key, others = name.replace(HELD_OUT, "data.val"), "training or validation" if name == TEST else "training"
    how = "".join(f" or share {grouping.title} with them" for grouping in ties.groupings)
    how += f", or {lineage.origins} was trained on them" if lineage.seen else ""
    if covers_all(repeats, digests):
        leak = f"all images of {key} repeat {others} images{how}"
        log.warning(f"The scores of {images.origin} say nothing of new images: {leak}.")
        return np.ones_like(repeats), leak
    examples = some_of([images.name(index) for index in np.flatnonzero(repeats)[:3]])
    log.warning(
        f"{repeats.sum():,} of the {len(images):,} images of {key} repeat {others} images{how}, so it is scored "
        f"without them. Among them: {examples}."
    )
    return ~repeats, ""
