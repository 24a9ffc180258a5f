"""The models and pictures that are timed. They are made once, and kept in the output folder."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

import quarterturn as qt
from quarterturn.data.catalog import open_data
from quarterturn.shifts.corruptions import REPORTED

# The last two show whether the speed carries over to other models and sizes.
NAMES = ("resnet26", "resnet18", "resnet14-48px", "resnet50")


@dataclass
class Subject:
    name: str
    photos: Path
    out: Path

    @cached_property
    def path(self):
        if self.name == "resnet26":
            return "cifar10-resnet26"
        path = self.out / f"{self.name}.safetensors"
        if not path.exists() and self.name == "resnet14-48px":
            pictures = open_data("cifar10", "train").subset(np.arange(15_000))
            qt.train(pictures, path, epochs=1, size=48, depth=14, norm="batch")
        elif not path.exists():
            # The branch need not be good to be timed, and auto does not use those of these models.
            qt.attach(f"timm:{self.name}.a1_in1k", self.photos / "source", steps=1, out=path)
        return str(path)

    @cached_property
    def model(self):
        return qt.load(self.path)

    @property
    def small(self):
        return self.model.preprocessing.small

    @cached_property
    def data(self):
        return open_data("cifar10" if self.small else self.photos / "test", "test")

    @cached_property
    def clean(self):
        order = np.random.default_rng(0).permutation(len(self.data))[: 2000 if self.small else 256]
        return np.stack(self.data.sample(order, self.model.preprocessing.fit))

    @cached_property
    def shifted(self):
        return qt.corrupt(self.clean, "gaussian_noise", 5 if self.small else 3)

    @cached_property
    def mixed(self):
        """Unrelated pictures, for the episodic methods."""
        pairs = enumerate(self.clean[:150])
        return np.concatenate([qt.corrupt(image, REPORTED[at % 15], seed=at) for at, image in pairs])

    def __str__(self):
        return f"{self.name} at {self.model.preprocessing.size} px"


def write_files(images, folder, labels=None):
    """As PNG, in their order, or in a folder for each label."""
    paths = []
    for at, image in enumerate(images):
        path = Path(folder, "" if labels is None else str(labels[at]), f"{at:05}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path, compress_level=1)
        paths.append(path)
    return paths
