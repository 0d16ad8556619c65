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


def jax_control_flow():
    """XLA runs these as graphs with child graphs and conditional nodes, and updates them."""
    lax = jax.lax
    weights, inputs = normal(64, 64) / 8, normal(50, 16, 64)

    def cell(weights, state, x):
        state = jnp.tanh(state @ weights + x)
        return state, state.sum()

    @jax.jit
    def scanned(weights, inputs):
        return lax.scan(lambda state, x: cell(weights, state, x), inputs[0], inputs)

    @jax.jit
    def counted(rounds, x):
        def body(carry):
            return carry[0] + 1, cell(weights, carry[1], x)[0]

        return lax.while_loop(lambda carry: carry[0] < rounds, body, (0, x))

    @jax.jit
    def chosen(index, x):
        x = lax.cond(index > 0, lambda: x + 1, lambda: x)
        return lax.switch(index, [jnp.sin, jnp.cos, lambda y: y @ weights], x)

    @jax.jit
    def nested(x):
        return lax.fori_loop(0, 9, lambda i, y: chosen(i % 3, counted(i, y)[1]), x)

    gradient = jax.jit(jax.grad(lambda weights, inputs: scanned(weights, inputs)[1].sum()))
    # The results are kept, so each call has other buffers and XLA must update its graphs.
    yield "scan", [scanned(weights, inputs + i) for i in range(4)]
    yield "gradient", [gradient(weights, inputs + i) for i in range(4)]
    loops = [counted(rounds, inputs[rounds]) for rounds in (7, 0, 1, 30)]
    assert [int(count) for count, _ in loops] == [7, 0, 1, 30]
    yield "while_loop", loops
    yield "cond and switch", [chosen(index, inputs[index]) for index in (0, 1, 2, 5, -1, 1)]
    yield "nested", [nested(inputs[i]) for i in range(3)]


def jax_libraries():
    a, b = normal(48, 48), normal(48, 3)
    solution = jnp.linalg.solve(a, b)
    np.testing.assert_allclose(np.asarray(a) @ np.asarray(solution), b, atol=0.05)
    yield "solve", solution
    yield "convolution", jax.lax.conv(normal(2, 8, 16, 16), normal(8, 8, 3, 3), (1, 1), "SAME")
