"""Your own method: train the classifier on its own confident answers.

python examples/own_method.py
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

import quarterturn as qt


@dataclass(frozen=True, kw_only=True)
class PseudoLabel(qt.Method):
    name: str = "pseudo-label"
    lr: float = 1e-4  # every field is a setting: Adapter(..., lr=1e-3)

    def parameters(self, network):
        return list(network.classifier.parameters())

    def step(self, learner, images, rng):
        probabilities = learner.predict(images)
        confidence, answer = probabilities.max(1)
        usual = learner.memory.get("usual", torch.tensor(0.5))
        if confidence > usual:
            target = answer.to(learner.backend.device)
            gradients = learner.gradients([lambda: F.cross_entropy(learner.logits(images), target)])
            learner.descend(gradients, self.lr)
        learner.memory["usual"] = usual.lerp(confidence[0], 0.05)
        return probabilities


if __name__ == "__main__":
    print(
        qt.bench("cifar10-resnet26", "cifar10", [PseudoLabel(guard=True), "auto"], shifts="extra", limit=200)[
            "means"
        ]
    )
