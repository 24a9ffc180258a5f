"""The same work in plain float32 PyTorch, as its authors' code does it. Each function takes uint8 images."""

import copy
import math
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torchvision.transforms import v2

from quarterturn.adapt.batch_statistics import blend_statistics
from quarterturn.objectives.augmix import _operate
from quarterturn.objectives.entropy import entropy, marginal_entropy


class Plain:
    """A private copy of the model. `method` supplies the settings and the choice of layers."""

    def __init__(self, model, method=None, device="cpu"):
        self.model, self.method, self.device = model.clone().to(device), method, device
        self.source, given = copy.deepcopy(self.model.state_dict()), model.preprocessing
        self.mean, self.std = (torch.tensor(v, device=device)[:, None, None] for v in (given.mean, given.std))
        crop = v2.RandomCrop(given.size, given.size // 8) if given.small else v2.RandomResizedCrop(given.size)
        self.augment = v2.Compose([crop, v2.RandomHorizontalFlip()])

    def reset(self):
        self.model.load_state_dict(self.source)

    def planes(self, images):
        return torch.tensor(images, device=self.device).permute(0, 3, 1, 2).contiguous()

    def logits(self, planes, turns=False):
        return self.model((planes / 255 - self.mean) / self.std, turns=turns)

    def batches(self, images, size):
        return (self.planes(images[at : at + size]) for at in range(0, len(images), size))

    def turned(self, views):
        turns = torch.randint(4, (len(views),))
        views = [view.rot90(turn, (1, 2)) for view, turn in zip(views, turns.tolist(), strict=True)]
        return torch.stack(views), turns.to(self.device)

    @torch.no_grad()
    def classify(self, planes):
        return self.logits(planes).softmax(1).cpu()


class Unadapted(Plain):
    def __call__(self, images):
        return torch.cat([self.classify(batch) for batch in self.batches(images, 32)])


class Norm(Plain):
    def __init__(self, model, method):
        super().__init__(model, method)
        blend_statistics(self.model, lambda count: method.prior / (method.prior + count))

    def __call__(self, images):
        return torch.cat([self.classify(batch) for batch in self.batches(images, self.method.batch_size)])


class TTT(Plain):
    def __call__(self, images):
        method, answers = self.method, []
        optimizer = torch.optim.SGD(method.parameters(self.model), method.lr)
        for (image,) in self.batches(images, 1):
            if method.episodic:
                self.reset()
            for _ in range(method.steps):
                views, turns = self.turned(
                    list(map(self.augment, [image] * method.task.view_count(self.model)))
                )
                descend(optimizer, F.cross_entropy(self.logits(views, turns=True), turns))
            answers.append(self.classify(image[None]))
        return torch.cat(answers)


class TorchTTT(Plain):
    """The package torch-ttt, set to as many views. By its design it also classifies them all."""

    def __init__(self, model, method):
        from torch_ttt.engine.ttt_engine import TTTEngine

        super().__init__(model, method)
        network = nn.Sequential(self.model.trunk, self.model.classifier)
        options = {"copy_model": False, "num_steps": method.steps}
        self.engine = TTTEngine(network, "0", self.model.rotation, optimization_parameters=options).eval()
        self.engine.optimizer = torch.optim.SGD(method.parameters(self.model), method.lr)

    def __call__(self, images):
        for (image,) in self.batches(images, 1):
            if self.method.episodic:
                self.reset()
            crops = [self.augment(image) for _ in range(self.method.task.view_count(self.model) // 4)]
            self.engine((torch.stack(crops) / 255 - self.mean) / self.std)


class Tent(Plain):
    def __init__(self, model, method):
        super().__init__(model, method)
        self.model.requires_grad_(False)
        self.weights = [weight.requires_grad_() for weight in method.parameters(self.model)]
        for layer in self.model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.train().track_running_stats = False
        kind = torch.optim.Adam if method.optimizer == "adam" else partial(torch.optim.SGD, momentum=0.9)
        self.optimizer = kind(self.weights, method.lr)

    def __call__(self, images):
        return torch.cat(
            [self.step(batch).softmax(1) for batch in self.batches(images, self.method.batch_size)]
        )

    def step(self, batch):
        logits = self.logits(batch)
        descend(self.optimizer, entropy(logits).mean())
        return logits.detach()


class SAR(Tent):
    def step(self, batch):
        logits = self.logits(batch)
        limit, doubt = 0.4 * math.log(logits.shape[1]), entropy(logits)
        if (kept := doubt < limit).any():
            uphill = torch.autograd.grad(doubt[kept].mean(), self.weights)
            scale = self.method.radius / (torch.cat(uphill).norm() + 1e-12)
            for weight, direction in zip(self.weights, uphill, strict=True):
                weight.data += scale * direction
            doubt = entropy(self.logits(batch))[kept]
            self.optimizer.zero_grad()
            doubt[doubt < limit].mean().nan_to_num().backward()
            for weight, direction in zip(self.weights, uphill, strict=True):
                weight.data -= scale * direction
            self.optimizer.step()
        return logits.detach()


class MEMO(Plain):
    def __init__(self, model, method):
        super().__init__(model, method)
        blend_statistics(self.model, lambda _: 16 / 17)
        self.rng = np.random.default_rng(0)

    def __call__(self, images):
        answers, optimizer = [], torch.optim.SGD(self.method.parameters(self.model), self.method.lr)
        for image in images:
            self.reset()
            views = torch.stack([self.augmix(Image.fromarray(image)) for _ in range(self.method.views)])
            descend(optimizer, marginal_entropy(self.logits(views)))
            answers.append(self.classify(self.planes(image[None])))
        return torch.cat(answers)

    def augmix(self, picture):
        crop, own = self.augment(picture), self.rng.random()
        mixed = own * v2.functional.pil_to_tensor(crop)
        for share in self.rng.dirichlet([1, 1, 1]):
            changed = crop
            for _ in range(self.rng.integers(1, 4)):
                changed = _operate(changed, self.rng)
            mixed += (1 - own) * share * v2.functional.pil_to_tensor(changed)
        return mixed


class Training(Plain):
    """The joint loss, with SGD. Under "expand" every picture takes all four turns."""

    def __call__(self, images, labels, recipe):
        optimizer = torch.optim.SGD(self.model.train().parameters(), recipe.lr, 0.9, weight_decay=5e-4)
        wanted = torch.tensor(labels).split(recipe.batch_size)
        for batch, classes in zip(self.batches(images, recipe.batch_size), wanted, strict=True):
            upright = torch.stack([self.augment(image) for image in batch])
            if recipe.rotation == "expand":
                views = torch.cat([upright.rot90(turn, (2, 3)) for turn in range(4)])
                turns = torch.arange(4).repeat_interleave(len(batch))
            else:
                views, turns = self.turned(upright)
            loss = F.cross_entropy(self.logits(upright), classes)
            descend(optimizer, loss + F.cross_entropy(self.logits(views, turns=True), turns))


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


# A method with no plain version here is held against the one that it is meant to replace.
PEERS = {
    "none": ("none", Unadapted),
    "ttt": ("ttt", TTT),
    "ttt-online": ("ttt-online", TTT),
    "ttt-bn": ("ttt", TTT),
    "auto": ("ttt-online", TTT),
    "auto-single": ("ttt", TTT),
    "norm": ("norm", Norm),
    "tent": ("tent", Tent),
    "memo": ("memo", MEMO),
    "eata": ("tent", Tent),
    "sar": ("sar", SAR),
    "deyo": ("sar", SAR),
    "roid": ("tent", Tent),
}

TIMM_LOOP = """
import json, sys, timm, torch, torchvision
model = timm.create_model(sys.argv[1], pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
data = torchvision.datasets.ImageFolder(sys.argv[2], transform)
names, paths = timm.data.ImageNetInfo().label_names(), (path for path, _ in data.samples)
with torch.inference_mode():
    for images, _ in torch.utils.data.DataLoader(data, 32, num_workers=int(sys.argv[3])):
        for confidence, index in zip(*model(images).softmax(1).max(1)):
            print(json.dumps(dict(source=next(paths), label=names[index], confidence=confidence.item())))
"""
