import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy.optimize import approx_fprime

from quarterturn.evaluate.theory import TwoLayerLinear, TwoLogistic, loss_after_step

rngs = st.integers(0, 2**32).map(np.random.default_rng)
many = settings(max_examples=100)


def linear(rng):
    return TwoLayerLinear(rng.normal(size=5), *rng.normal(size=(2, 3)), *rng.normal(size=2)), rng.normal(
        size=(3, 5)
    )


def logistic(rng):
    return TwoLogistic(*rng.normal(size=(2, 4))), rng.normal(size=4)


@pytest.mark.parametrize("draw", [linear, logistic])
@given(rng=rngs)
def test_the_class_gradient_is_the_losss_slope(draw, rng):
    model, shared = draw(rng)
    slope = approx_fprime(shared.ravel(), lambda flat: model.class_loss(flat.reshape(shared.shape)))
    assert np.allclose(model.gradients(shared)[0].ravel(), slope, atol=1e-4)


@many
@given(rng=rngs, rate=st.floats(0, 1))
def test_the_linear_models_identity_is_exact(rng, rate):
    model, shared = linear(rng)
    best = model.best_rate(shared)
    assert loss_after_step(model, shared, rate) == pytest.approx(
        (1 - rate / best) ** 2 * model.class_loss(shared)
    )
    assert np.sign(best) == np.sign(np.vdot(*model.gradients(shared)))


@many
@given(rng=rngs, share=st.floats(0.01, 0.999))
def test_aligned_gradients_guarantee_a_drop(rng, share):
    model, shared = logistic(rng)
    inner = np.vdot(*model.gradients(shared))
    assume(inner > 1e-4)
    epsilon = share * inner
    drop = model.class_loss(shared) - loss_after_step(model, shared, model.safe_rate(epsilon))
    assert drop >= model.guaranteed_drop(epsilon) > 0


@pytest.mark.parametrize("draw", [linear, logistic])
@many
@given(rng=rngs, rate=st.floats(1e-3, 1))
def test_opposed_gradients_raise_the_loss(draw, rng, rate):
    model, shared = draw(rng)
    assume(np.vdot(*model.gradients(shared)) < -1e-4)
    assert loss_after_step(model, shared, rate) > model.class_loss(shared)
