#!/usr/bin/env python3
"""Times a kernel over managed memory, in an own context and under `ctxbroker run`."""

import argparse
import ctypes
import json
import statistics
import sys
import time
from collections.abc import Callable

from sides import parse_options, run_side

BYTES = 256 << 20
PASSES = 9


def measure() -> dict[str, float]:
    """The median milliseconds of a kernel that adds 1 to each element, by the memory's state."""
    import cupy

    def median_pass(memory: cupy.cuda.MemoryPointer, before: Callable[[], object]) -> float:
        values = cupy.ndarray(BYTES // 4, cupy.float32, memory)
        seconds = []
        for _ in range(PASSES):
            before()
            start = time.perf_counter()
            values += 1
            cupy.cuda.runtime.deviceSynchronize()
            seconds.append(time.perf_counter() - start)
        return 1000 * statistics.median(seconds)

    managed = cupy.cuda.malloc_managed(BYTES)
    return {
        "device": median_pass(cupy.cuda.alloc(BYTES), lambda: None),
        "managed, last used by a kernel": median_pass(managed, lambda: None),
        "managed, last written by the CPU": median_pass(
            managed, lambda: ctypes.memset(managed.ptr, 0, BYTES)
        ),
    }


def main() -> int:
    options = parse_options(argparse.ArgumentParser(description=__doc__))
    if options.one_side:
        print(json.dumps(measure()))
        return 0
    own = json.loads(run_side([]))
    brokered = json.loads(run_side([options.ctxbroker, "run", "--private", "--"]))
    print(f"{'memory':34}{'own ms':>8}{'brokered ms':>13}{'ratio':>7}")
    for name in own:
        print(f"{name:34}{own[name]:8.2f}{brokered[name]:13.2f}{brokered[name] / own[name]:7.2f}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
