"""JAX, with no PyTorch in the process."""

import jax
import jax.numpy as jnp
import numpy as np


def normal(*shape):
    assert jax.default_backend() == "gpu"
    return jnp.asarray(np.random.default_rng(shape).standard_normal(shape, np.float32))


def jax_training():
    def loss_of(weights, x, y):
        return jnp.mean((jnp.tanh(x @ weights[0] / 8) @ weights[1] / 8 - y) ** 2)

    @jax.jit
    def step(weights, x, y):
        loss, gradients = jax.value_and_grad(loss_of)(weights, x, y)
        return jax.tree.map(lambda w, g: w - g, weights, gradients), loss

    weights, x, y, losses = [normal(64, 96), normal(96, 8)], normal(32, 64), normal(32, 8), []
    for _ in range(20):
        weights, loss = step(weights, x, y)
        losses.append(float(loss))
    assert losses[-1] < losses[0]
    yield "losses", losses
    yield "weights", weights
    yield "random", jax.random.uniform(jax.random.key(0), (1000,))
    yield "loop", jax.lax.while_loop(lambda v: v.max() < 100, lambda v: 2 * v + 1, x)


def jax_libraries():
    a, b = normal(48, 48), normal(48, 3)
    solution = jnp.linalg.solve(a, b)
    np.testing.assert_allclose(np.asarray(a) @ np.asarray(solution), b, atol=0.05)
    yield "solve", solution
    yield "convolution", jax.lax.conv(normal(2, 8, 16, 16), normal(8, 8, 3, 3), (1, 1), "SAME")
