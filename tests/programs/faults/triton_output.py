"""Triton kernels that print and assert."""

import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["first"])
def print_kernel(first, COUNT: tl.constexpr):
    tl.device_print("value", first + tl.arange(0, COUNT))


@triton.jit(debug=True, do_not_specialize=["limit"])
def check_kernel(limit, COUNT: tl.constexpr):
    tl.device_assert(tl.arange(0, COUNT) < limit, "index < limit")


def print_values(first, count):
    print_kernel[(1,)](first, COUNT=count, num_warps=count // 32)


def check_limit(limit, count):
    check_kernel[(1,)](limit, COUNT=count, num_warps=count // 32)


def synchronize():
    torch.cuda.synchronize()
