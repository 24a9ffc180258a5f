"""The paper's Theorem 1, on the two models for which it can be worked out."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit


@dataclass(frozen=True)
class TwoLayerLinear:
    """One example `x` through a shared matrix A, under the fixed heads `v` (class) and `w` (self-supervised).

    The losses are (y1 - v'Ax)^2 / 2 and (y2 - w'Ax)^2 / 2.
    """

    x: np.ndarray
    v: np.ndarray
    w: np.ndarray
    y1: float
    y2: float

    def class_loss(self, shared: np.ndarray) -> float:
        return self._residuals(shared)[0] ** 2 / 2

    def gradients(self, shared: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of the class loss and of the self-supervised loss."""
        r1, r2 = self._residuals(shared)
        return -r1 * np.outer(self.v, self.x), -r2 * np.outer(self.w, self.x)

    def best_rate(self, shared: np.ndarray) -> float:
        """eta*. A step of eta multiplies the class loss by exactly (1 - eta / eta*)^2."""
        r1, r2 = self._residuals(shared)
        return float(r1 / (r2 * (self.v @ self.w) * (self.x @ self.x)))

    def _residuals(self, shared: np.ndarray) -> tuple[float, float]:
        return float(self.y1 - self.v @ shared @ self.x), float(self.y2 - self.w @ shared @ self.x)


@dataclass(frozen=True)
class TwoLogistic:
    """Shared weights t under the convex, smooth losses log(1 + exp(-a't)) (class) and log(1 + exp(-b't))."""

    a: np.ndarray
    b: np.ndarray

    def class_loss(self, shared: np.ndarray) -> float:
        return float(np.logaddexp(0, -self.a @ shared))

    def gradients(self, shared: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return -expit(-self.a @ shared) * self.a, -expit(-self.b @ shared) * self.b

    def safe_rate(self, epsilon: float) -> float:
        """epsilon / (beta G^2), for the class loss's smoothness beta and the bound G on both gradients."""
        beta, squared_bound = self.a @ self.a / 4, max(self.a @ self.a, self.b @ self.b)
        return float(epsilon / (beta * squared_bound))

    def guaranteed_drop(self, epsilon: float) -> float:
        """Of the class loss after a step of `safe_rate`, if the gradients' inner product exceeds epsilon."""
        return self.safe_rate(epsilon) * epsilon / 2


def loss_after_step(model: TwoLayerLinear | TwoLogistic, shared: np.ndarray, rate: float) -> float:
    """The class loss after one gradient step on the self-supervised loss alone."""
    return model.class_loss(shared - rate * model.gradients(shared)[1])
