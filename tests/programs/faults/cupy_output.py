"""CuPy kernels that print and assert."""

import cupy as cp
import numpy as np

SOURCE = r"""
extern "C" __global__ void print_values(int first) { printf("value: %d\n", first + threadIdx.x); }
extern "C" __global__ void greet() { printf("greeting\n"); }
extern "C" __global__ void check_limit(int limit) { assert(threadIdx.x < limit); }
"""
module = cp.RawModule(code=SOURCE)


def print_values(first, count):
    module.get_function("print_values")((1,), (count,), (np.int32(first),))


def greet():
    module.get_function("greet")((1,), (1,), ())


def check_limit(limit, count):
    module.get_function("check_limit")((1,), (count,), (np.int32(limit),))


def synchronize():
    cp.cuda.Device().synchronize()
