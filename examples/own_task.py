"""Your own self-supervised task: tell which colour channel of a view was inverted.

python examples/own_task.py
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import quarterturn as qt


@dataclass(frozen=True)
class InvertedChannel:
    views: int = 6  # every field is a setting: Adapter(..., views=12)

    def check(self, model):
        if not hasattr(model, "channel_head"):
            raise qt.InputError("the model has no channel head; add one with add_head")

    def parameters(self, model):
        return [*model.trunk.parameters(), *model.channel_head.parameters()]

    def draw(self, model, image, rng):
        channels = rng.integers(3, size=self.views)
        return np.where(channels[:, None, None, None] == np.arange(3), 255 - image, image), channels

    def losses(self, model, views, targets, device):
        def loss():
            logits = model.channel_head(model.trunk(model.preprocessing.normalise(views, device)))
            return F.cross_entropy(logits.float(), torch.from_numpy(targets).to(device))

        return [loss]


def add_head(model, source_images):
    """A copy of the model with a head for the task, fitted over the frozen trunk."""
    model, task, rng = model.clone(), InvertedChannel(), np.random.default_rng(0)
    width = model.trunk(model.preprocessing.normalise(source_images[:1])).shape[1]
    model.channel_head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 3))
    optimizer = torch.optim.Adam(model.channel_head.parameters(), 0.01)
    for image in source_images:
        (loss,) = task.losses(model, *task.draw(model, image, rng), "cpu")
        optimizer.zero_grad()
        loss().backward(inputs=list(model.channel_head.parameters()))
        optimizer.step()
    return model


METHOD = qt.TTT(name="inverted-channel", task=InvertedChannel(), lr=1e-4)

if __name__ == "__main__":
    from quarterturn.data.catalog import open_data

    ready = add_head(qt.load("cifar10-resnet26"), open_data("cifar10", "train").images[:1000])
    print(qt.bench(ready, "cifar10", [METHOD, "ttt-online"], shifts="extra", limit=200, views=6)["means"])
