"""How unsure a prediction is, in nats."""

import math

from torch import Tensor


def entropy(logits: Tensor) -> Tensor:
    """Of each row's softmax, with a sound gradient."""
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1)


def marginal_entropy(logits: Tensor) -> Tensor:
    """Of the mean of the rows' softmaxes."""
    return entropy(logits.log_softmax(1).logsumexp(0, keepdim=True))[0]


def entropy_of(probabilities: Tensor) -> Tensor:
    return -probabilities.xlogy(probabilities).sum(1)


def reliable_entropy(classes: int) -> float:
    """E0: below it, EATA and its successors trust a prediction."""
    return 0.4 * math.log(classes)
