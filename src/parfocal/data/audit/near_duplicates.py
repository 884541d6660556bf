"""Finding the images that show the same scene, from their thumbnails, without comparing all pairs.

Spectra, which neither shifts nor mirroring change, propose a few candidates for each image. A candidate is accepted
if its detail matches, and far better than that of its rivals: the most similar images of other classes, and its own
mirror image. That keeps apart the images of a uniform domain, such as solar cells, which all match each other well.
"""

from collections.abc import Iterator

import numpy as np
import numpy.typing as npt
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from parfocal.core.seeding import numpy_random
from parfocal.data.audit.components import components
from parfocal.data.audit.registration import SIDE, correlations, detail
from parfocal.data.dataset import Indices

Thumbnails = npt.NDArray[np.uint8]
"""(images, SIDE, SIDE)."""

_FREQUENCIES = 13
_CANDIDATES = 4
_LEAST_SPECTRAL_COSINE = 0.4
_ALWAYS_COMPARED = 4000
"""So many of the best candidates are compared whatever their cosine, as that takes about a second."""
_MOST_MISMATCH = 0.25
"""A mismatch is one less the correlation of two images' detail."""
_MOST_FOR_COPIES = 0.005
_FULL = 0.6
"""Where detail is spread over less of an image than this, a match is weaker evidence, and must be closer."""
_SHARES = (0.1, 0.3)
"""A near-duplicate's mismatch, as a share of its rivals', may be as large as theirs is, within these bounds."""
_GAP_SHARE = 0.35
"""A scene stands apart from all other images. A crowd of similar digits does not."""
_ROUNDS = 3
_LEAF, _TREES = 2048, 4
_AT_ONCE = 256


def thumbnail(picture: Image.Image) -> npt.NDArray[np.uint8]:
    """Of an RGB picture. The colours count equally, so that a change of hue changes little."""
    return np.asarray(np.rint(np.asarray(picture.resize((SIDE, SIDE), Image.Resampling.BILINEAR)).mean(2)), np.uint8)


def near_duplicates(thumbnails: Thumbnails, labels: Indices) -> Indices:
    """(pairs, 2): enough links to connect the images of each scene. A label of -1 is none."""
    count, pixels = len(thumbnails), torch.from_numpy(thumbnails)
    links, mismatches = np.empty((0, 2), np.int64), np.empty(0)
    if count < 2:
        return links
    spectra, fill = _spectra(pixels)
    scenes, searching = np.arange(count), np.ones(count, bool)
    # An image without a label may be of the same scene as a labelled one, so it is no rival.
    rivals = (_nearest(spectra, labels, labels >= 0) if np.ptp(labels) else _nearest(spectra, scenes))[0]
    usual = np.full((2, count), np.nan)
    for _ in range(_ROUNDS):
        nearest, cosines = _nearest(spectra, scenes)
        least = min(_LEAST_SPECTRAL_COSINE, np.sort(cosines, None)[-_ALWAYS_COMPARED:][0])
        owners, ranks = np.nonzero((cosines >= least) & (nearest >= 0) & searching[:, None])
        pairs = np.unique(np.sort(np.stack([owners, nearest[owners, ranks]], 1)), axis=0)
        plain, warped = 1 - _compared(pixels, pairs)
        is_close = warped <= _MOST_MISMATCH * (fill[pairs].min(1) / _FULL).clip(max=1) ** 2
        pairs, plain, warped = pairs[is_close], plain[is_close], warped[is_close]
        new = np.intersect1d(pairs, np.flatnonzero(np.isnan(usual[0])))
        usual[:, new] = _rival_mismatches(pixels, new, rivals[new])
        others, mirrored = usual[:, pairs].min(2)
        closest = np.minimum(others, mirrored)
        is_copy = plain <= np.minimum(_MOST_FOR_COPIES, others * _SHARES[0])
        is_kept = is_copy | (warped < closest * closest.clip(*_SHARES))
        mismatches = np.append(mismatches, np.where(is_copy, 0, warped)[is_kept])
        scenes = components(count, links := np.concatenate([links, pairs[is_kept]]))
        # An image whose candidates were all of its own scene may have more.
        if not (searching := searching & (scenes[nearest] == scenes[:, None]).all(1) & (nearest >= 0).all(1)).any():
            break
    return links[mismatches <= _GAP_SHARE * _gaps(pixels, spectra, scenes, np.unique(links))[scenes[links[:, 0]]]]


def _gaps(pixels: Tensor, spectra: Tensor, scenes: Indices, linked: Indices) -> npt.NDArray[np.float64]:
    """By scene, the mean mismatch of its images with their best match outside it."""
    if not len(linked):
        return np.empty(0)
    mismatches = 1 - _matches(pixels, linked, _nearest(spectra, scenes)[0][linked]).max(1)
    return np.asarray(np.bincount(scenes[linked], mismatches) / np.bincount(scenes[linked]).clip(1))


def _spectra(pixels: Tensor) -> tuple[Tensor, npt.NDArray[np.float32]]:
    """Of length 1, the same in all eight orientations; and how much of each image has detail."""
    window, low = torch.hann_window(SIDE + 2, periodic=False)[1:-1].sqrt(), torch.arange(_FREQUENCIES)
    rows, columns = torch.triu_indices(_FREQUENCIES, _FREQUENCIES)
    spectra, fill = [], []
    for part in map(detail, pixels.split(_AT_ONCE)):
        sizes = torch.fft.rfft2(part * window * window[:, None])[..., low].abs()
        sizes = sizes[:, low] + sizes[:, -low]
        both = torch.stack([sizes + sizes.mT, (sizes - sizes.mT).abs()], 1)
        spectra.append(functional.normalize(both[..., rows, columns].flatten(1)))
        energy = functional.avg_pool2d(part.square(), 4).flatten(1)
        fill.append(energy.mean(1).square() / energy.square().mean(1).clamp_min(1e-12))
    whole = torch.cat(spectra)
    # Standardised, or what all images share would decide. A few images are no measure of that.
    mean, spread = whole.mean(0) * (len(whole) > 4 * _CANDIDATES), whole.std(0)
    spread += spread.mean() / 2 + 1e-6
    return functional.normalize((whole - mean) / spread), torch.cat(fill).numpy()


def _nearest(
    spectra: Tensor, kinds: Indices, among: npt.NDArray[np.bool_] | None = None
) -> tuple[Indices, npt.NDArray[np.float32]]:
    """For each image the nearest few of another kind, and their cosines. -1 stands for none."""
    kind = torch.from_numpy(kinds)
    nearest, cosines = torch.full((len(spectra), _CANDIDATES), -1), torch.full((len(spectra), _CANDIDATES), -1.0)
    for leaf in _leaves(spectra):
        near = (spectra[leaf] @ spectra[leaf].T).masked_fill_(kind[leaf, None] == kind[leaf], -2)
        if among is not None:
            near.masked_fill_(~torch.from_numpy(among)[leaf], -2)
        values, places = near.topk(min(_CANDIDATES, len(leaf)))
        values.masked_fill_((leaf[places][:, :, None] == nearest[leaf][:, None]).any(2), -2)
        cosines[leaf], order = torch.cat([cosines[leaf], values], 1).topk(_CANDIDATES)
        nearest[leaf] = torch.cat([nearest[leaf], leaf[places]], 1).gather(1, order)
    return nearest.numpy(), cosines.numpy()


def _leaves(spectra: Tensor) -> Iterator[Tensor]:
    """Of random projection trees: sets of images that are likely to hold each other's neighbours."""
    random = numpy_random(0, "near-duplicates")
    parts = [torch.arange(len(spectra))] * (_TREES if len(spectra) > _LEAF else 1)
    while parts:
        if len(part := parts.pop()) <= _LEAF:
            yield part
        else:
            ends = spectra[part[random.randint(len(part), size=2)]]
            parts += part[(spectra[part] @ (ends[0] - ends[1])).argsort(stable=True)].tensor_split(2)


def _compared(pixels: Tensor, pairs: Indices, orientations: slice = slice(8)) -> npt.NDArray[np.float32]:
    """(2, pairs): the `correlations`."""
    parts = torch.from_numpy(pairs).split(_AT_ONCE) if len(pairs) else ()
    found = [correlations(detail(pixels[part[:, 0]]), detail(pixels[part[:, 1]]), orientations) for part in parts]
    return torch.cat([torch.empty(2, 0), *found], 1).numpy()


def _rival_mismatches(pixels: Tensor, images: Indices, rivals: Indices) -> npt.NDArray[np.float32]:
    """(2, images): of the third best, as others may be copies under another label; and of its mirror image."""
    mirrored = _compared(pixels, np.stack([images, images], 1), slice(1, 4))[1]
    return 1 - np.stack([np.sort(_matches(pixels, images, rivals), 1)[:, -3], mirrored])


def _matches(pixels: Tensor, images: Indices, others: Indices) -> npt.NDArray[np.float32]:
    """The warped correlation of each image with each in its row of `others`."""
    pairs = np.stack([images.repeat(_CANDIDATES), others.ravel()], 1)
    return np.where(others >= 0, _compared(pixels, pairs)[1].reshape(others.shape), 0)
