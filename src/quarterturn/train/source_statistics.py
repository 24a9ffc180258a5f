"""What the training domain looks like, to the eye and to the network."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from scipy.cluster.vq import kmeans2
from torch import Tensor

from quarterturn.adapt.corrections.defects import noise_levels, remove_specks
from quarterturn.adapt.corrections.repair import Repairer
from quarterturn.adapt.corrections.spectrum import Spectrum, to_planes, transform
from quarterturn.adapt.methods.eata import fisher_information
from quarterturn.data.image_set import ImageSet
from quarterturn.kernels.backend import Backend
from quarterturn.models.model import Model
from quarterturn.objectives.alignment import deviation, norm_layers, watching
from quarterturn.shifts.corruptions import corrupt
from quarterturn.train.cost import Cost

# More classes than this are clustered into groups, each with this many pictures or so.
_MOST_GROUPS, _PICTURES_A_GROUP = 16, 50
# The whole domain counts as this many pictures of each group.
_GROUP_PRIOR = 2
# The share of source pictures that each limit leaves alone. Fine grey texture is easily taken for noise.
_USUAL, _UNSPECKLED, _NOISELESS = 0.98, 0.8, [0.98, 0.9, 0.9]
_LEAST_SPECKS, _LEAST_NOISE = 0.004, 0.004
# Added to each profile number's variance, for those that never vary in the source.
_RIDGE = 0.02
_CONFIDENT = 0.8


def record_statistics(model: Model, data: ImageSet, backend: Backend) -> None:
    """Set `model.statistics`, from as fair a sample of the pictures as is affordable."""
    cost = Cost.of(model)
    order = np.random.default_rng(0).permutation(len(data))[: cost.affordable_images(0.5, 200, 5000)]
    images = data.sample(order, model.preprocessing.fit)
    found = source_statistics(model, images, backend)
    found["fisher"] = fisher_information(model, images[: cost.affordable_images(2, 64, 2000)], backend)
    found["smooth"] = smoothing_helps(model, found, images[: cost.affordable_images(8, 48, 256)], backend)
    model.statistics = found


def smoothing_helps(
    model: Model, statistics: Mapping[str, Tensor], images: Sequence[np.ndarray], backend: Backend
) -> Tensor:
    """Whether the model keeps more of its answers on speckled copies once they are smoothed.

    Smoothing also removes texture, which a network that bears noise well misses more.
    """
    network, speckled = backend.prepare(model), corrupt(images, "speckle_noise")

    def answers(pictures: Sequence[np.ndarray]) -> Tensor:
        with backend.estimating():
            logits = list(map(network, _passes(model, pictures, backend)))
        return torch.cat(logits).float().softmax(1)

    def kept(smooth: Tensor) -> float:
        repairer = Repairer({**statistics, "smooth": smooth})
        return float((clean * answers([repairer.repair(repairer.look(each)) for each in speckled])).sum())

    clean = answers(images)
    return max(torch.tensor([True, False]), key=kept)


def source_statistics(model: Model, images: Sequence[np.ndarray], backend: Backend) -> dict[str, Tensor]:
    """Means over the pictures, most of them for each group of classes that the model sees there."""
    logits, mirrored, moments = _run_network(model, images, backend)
    probabilities = logits.softmax(1)
    groups = _group_classes(logits)
    members = torch.zeros(len(images), int(groups.max()) + 1).index_add(1, groups, probabilities)
    weights = members.T + _GROUP_PRIOR / len(images)
    weights /= weights.sum(1, keepdim=True)
    found = {
        "images": torch.tensor(len(images)),
        "mirror": torch.tensor(_mirror_keeps_classes(probabilities, mirrored.softmax(1))),
        "confidence": torch.stack([probabilities.amax(1).mean(), probabilities.amax(1).std(correction=0)]),
        "groups/of_class": groups,
        "groups/shares": members.mean(0),
    }
    for name, each in moments.items():
        found[f"moments/{name}"] = by_group = torch.tensordot(weights, each, 1)
        found[f"spread/{name}"] = _spread(each, torch.tensordot(members, by_group, 1))
    return found | _picture_statistics(images, weights.numpy())


def _run_network(
    model: Model, images: Sequence[np.ndarray], backend: Backend
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """Each picture's logits, its mirror image's, and its (2, channels) moments at each norm layer."""
    network = backend.prepare(model)
    axes = _picture_axes(network, images[0], backend)
    layers = {name: network.get_submodule(name) for name in axes}
    logits, mirrored, moments = [], [], defaultdict(list)
    latest: dict[str, Tensor] = {}

    def note(name: str, x: Tensor) -> None:
        x = x.movedim(axes[name], 0)
        latest[name] = torch.stack([x.mean(1), x.square().mean(1)], 1).cpu()

    with backend.predicting():
        for inputs in _passes(model, images, backend):
            with watching(layers, note):
                logits.append(network(inputs).cpu())
            mirrored.append(network(inputs.flip(3)).cpu())
            for name, each in latest.items():
                # Windowed attention folds each picture into several rows.
                moments[name].append(each.view(len(inputs), -1, *each.shape[1:]).mean(1))
    return torch.cat(logits), torch.cat(mirrored), {name: torch.cat(each) for name, each in moments.items()}


def _passes(model: Model, images: Sequence[np.ndarray], backend: Backend) -> Iterator[Tensor]:
    size = backend.pass_size(model.preprocessing.size)
    for start in range(0, len(images), size):
        yield model.preprocessing.normalise(np.stack(images[start : start + size]), backend.device)


def _picture_axes(network: Model, image: np.ndarray, backend: Backend) -> dict[str, int]:
    """The axis that counts the pictures at each norm layer: some transformers put it second."""

    def shapes(count: int) -> dict[str, torch.Size]:
        found: dict[str, torch.Size] = {}
        with (
            backend.predicting(),
            watching(norm_layers(network), lambda name, x: found.update({name: x.shape})),
        ):
            network(network.preprocessing.normalise(np.stack([image] * count), backend.device))
        return found

    one, two = shapes(1), shapes(2)
    return {name: axis for name in one for axis in (0, 1) if one[name][axis] != two[name][axis]}


def _group_classes(logits: Tensor) -> Tensor:
    """Each class's group: itself, or else a cluster of classes that the same pictures excite."""
    if logits.shape[1] <= _MOST_GROUPS:
        return torch.arange(logits.shape[1])
    responses = logits - logits.mean(0) - logits.mean(1, keepdim=True) + logits.mean()
    points = torch.nn.functional.normalize(responses.T.double()).numpy()
    count = int(np.clip(len(logits) // _PICTURES_A_GROUP, 1, _MOST_GROUPS))
    with warnings.catch_warnings(action="ignore"):  # of an empty cluster, which is dropped
        _, labels = kmeans2(
            points, points[np.linspace(0, len(points) - 1, count).astype(int)], minit="matrix"
        )
    return torch.from_numpy(np.unique(labels, return_inverse=True)[1])


def _spread(moments: Tensor, expected: Tensor) -> Tensor:
    """The mean square by which one picture's content moves a layer's `deviation`."""
    whole, small = moments.mean(0), 0.01
    # A small share of each picture's excess, since in a stream's mean it acts to first order.
    moved = whole + small * (moments - expected)
    return torch.vmap(deviation, (0, None))(moved, whole).square().mean() / small**2


def _mirror_keeps_classes(plain: Tensor, mirrored: Tensor) -> bool:
    """False if mirroring costs much confidence overall, or confidently turns one class into another."""
    confidence, answers = plain.max(1)
    if mirrored.gather(1, answers[:, None]).mean() < 0.85 * confidence.mean():
        return False
    sure = confidence > _CONFIDENT
    turned = sure & (mirrored.amax(1) > _CONFIDENT) & (mirrored.argmax(1) != answers)
    of_class, turned_of_class = (
        answers[chosen].bincount(minlength=plain.shape[1]) for chosen in (sure, turned)
    )
    one_class = ((turned_of_class >= 3) & (3 * turned_of_class >= of_class)).any()
    return not (one_class or turned.sum() > max(0.02 * len(plain), 2))


def _picture_statistics(images: Sequence[np.ndarray], weights: np.ndarray) -> dict[str, Tensor]:
    energy = np.asarray(sum(transform(to_planes(image)) ** 2 for image in images) / len(images))
    spectrum = Spectrum(energy)

    def measure(image: np.ndarray) -> tuple[np.ndarray | float, ...]:
        planes = to_planes(image)
        each = transform(planes)
        spectral = spectrum.profile(each), spectrum.pool(each, spectrum.cells), spectrum.colour(each)
        return *spectral, remove_specks(image)[1], noise_levels(planes)

    profiles, cells, colours, specks, noise = map(np.array, zip(*map(measure, images), strict=True))
    centred = profiles - profiles.mean(0)
    covariance = centred.T @ centred / len(images) + _RIDGE * np.eye(profiles.shape[1])
    distances = (centred * np.linalg.solve(covariance, centred.T).T).sum(1)
    found = {
        "spectrum/energy": energy,
        "spectrum/cells": np.tensordot(weights, cells, 1),
        "spectrum/colour": weights @ colours,
        "profile/mean": profiles.mean(0),
        "profile/covariance": covariance,
        "profile/groups": weights @ profiles,
        "limit/distance": np.quantile(distances, _USUAL),
        "limit/specks": max(np.quantile(specks, _UNSPECKLED), _LEAST_SPECKS),
        "limit/noise": np.quantile(noise, _NOISELESS, axis=0).diagonal(0, 0, 2).clip(min=_LEAST_NOISE),
    }
    return {name: torch.as_tensor(value) for name, value in found.items()}
