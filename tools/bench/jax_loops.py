#!/usr/bin/env python3
"""Times JAX's control flow in its own context and under `ctxbroker run`, and prints the ratios.

Exits with 1 if a run fails or the two sides compute different results.
"""

import argparse
import hashlib
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, TypedDict

from sides import parse_options, run_side

ROUNDS = 200
CALLS = 40
REPEATS = 3


class Timing(TypedDict):
    seconds: float
    digest: str


def programs() -> dict[str, Callable[[], Any]]:
    import jax
    import numpy as np
    from jax import lax
    from jax import numpy as jnp

    random = np.random.default_rng(0)
    weights = jnp.asarray(random.standard_normal((128, 128), "f") / 12)
    inputs = jnp.asarray(random.standard_normal((ROUNDS, 32, 128), "f"))

    def cell(weights: Any, state: Any, x: Any) -> Any:
        return jnp.tanh(state @ weights + x)

    def scan(weights: Any, inputs: Any) -> Any:
        return lax.scan(lambda state, x: (cell(weights, state, x), None), inputs[0], inputs)[0]

    def while_loop(weights: Any, inputs: Any) -> Any:
        # The count depends on the data, so that XLA cannot know it.
        rounds = jnp.where(jnp.isfinite(inputs[0, 0, 0]), ROUNDS, 0)
        return lax.while_loop(
            lambda carry: carry[0] < rounds,
            lambda carry: (carry[0] + 1, cell(weights, carry[1], inputs[0])),
            (0, inputs[0]),
        )[1]

    def cond(weights: Any, inputs: Any) -> Any:
        def body(i: Any, x: Any) -> Any:
            return lax.cond(i % 2 == 0, lambda: cell(weights, x, inputs[0]), lambda: jnp.sin(x))

        return lax.fori_loop(0, ROUNDS, body, inputs[0])

    def switch(weights: Any, inputs: Any) -> Any:
        branches = [jnp.sin, jnp.cos, lambda x: cell(weights, x, inputs[0])]
        return lax.fori_loop(0, ROUNDS, lambda i, x: lax.switch(i % 3, branches, x), inputs[0])

    def compiled(function: Callable[[Any, Any], Any]) -> Callable[[], Any]:
        jitted = jax.jit(function)
        return lambda: jitted(weights, inputs).block_until_ready()

    return {
        "scan": compiled(scan),
        "gradient": compiled(jax.grad(lambda weights, inputs: scan(weights, inputs).sum())),
        "while_loop": compiled(while_loop),
        "cond": compiled(cond),
        "switch": compiled(switch),
    }


def measure(program: Callable[[], Any]) -> Timing:
    digest = hashlib.sha256(program().tobytes()).hexdigest()
    times = []
    for _ in range(CALLS):
        start = time.perf_counter()
        program()
        times.append(time.perf_counter() - start)
    return {"seconds": statistics.median(times), "digest": digest}


def time_side(prefix: list[str], cache: str) -> dict[str, Timing]:
    # XLA picks kernels by timing them. A shared cache gives both sides the same ones.
    output = run_side(
        prefix,
        JAX_COMPILATION_CACHE_DIR=cache,
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
        JAX_PLATFORMS="cuda",
    )
    timings: dict[str, Timing] = json.loads(output)
    return timings


def main() -> int:
    options = parse_options(argparse.ArgumentParser(description=__doc__))
    if options.one_side:
        print(json.dumps({name: measure(program) for name, program in programs().items()}))
        return 0

    prefixes = [[], [options.ctxbroker, "run", "--private", "--"]]
    with tempfile.TemporaryDirectory() as cache:
        runs = [time_side(prefix, cache) for _ in range(REPEATS) for prefix in prefixes]
    print(f"{'program':12}{'own ms':>9}{'brokered ms':>13}{'speed':>7}  results")
    all_equal = True
    for name in runs[0]:
        own, brokered = (
            1000 * statistics.median(run[name]["seconds"] for run in runs[side::2])
            for side in (0, 1)
        )
        equal = len({run[name]["digest"] for run in runs}) == 1
        all_equal &= equal
        verdict = "equal" if equal else "DIFFER"
        print(f"{name:12}{own:9.2f}{brokered:13.2f}{own / brokered:7.2f}  {verdict}")
    return 0 if all_equal else 1


if __name__ == "__main__":
    sys.exit(main())
