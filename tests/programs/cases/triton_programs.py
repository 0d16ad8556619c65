"""Triton kernels."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from cases.torch_support import begin

SIZE, TILE = 256, 64


@triton.jit
def softmax(source, target, columns, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    offsets = tl.program_id(0) * columns + column
    row = tl.load(source + offsets, mask=column < columns, other=-float("inf"))
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(target + offsets, weights / tl.sum(weights, 0), mask=column < columns)


@triton.jit
def multiply(a, b, c, size, TILE: tl.constexpr):
    row, column = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    total = tl.zeros((TILE, TILE), tl.float32)
    for inner in range(0, size, TILE):
        total = tl.dot(a.load([row, inner]), b.load([inner, column]), total)
    c.store([row, column], total)


@triton.jit
def twice(pointer, size, TILE: tl.constexpr):
    matrix = tl.make_tensor_descriptor(pointer, [size, size], [size, 1], [TILE, TILE])
    row, column = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    matrix.store([row, column], matrix.load([row, column]) * 2)


def triton_kernel():
    begin()
    x = torch.randn(100, 781).cuda()
    result = torch.empty_like(x)
    softmax[(100,)](x, result, 781, BLOCK=1024)
    torch.testing.assert_close(result, x.softmax(1))
    yield "softmax", result


def triton_tma():
    begin()
    a, b = (torch.randint(-3, 4, (SIZE, SIZE)).half().cuda() for _ in range(2))
    c, grid = torch.zeros(SIZE, SIZE).cuda(), (SIZE // TILE, SIZE // TILE)
    expected = a.cpu().float() @ b.cpu().float()
    descriptors = [TensorDescriptor.from_tensor(each, [TILE, TILE]) for each in (a, b, c)]
    multiply[grid](*descriptors, SIZE, TILE=TILE)
    assert torch.equal(c.cpu(), expected)
    yield "descriptors made on the host", c

    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
    twice[grid](c, SIZE, TILE=TILE)
    assert torch.equal(c.cpu(), 2 * expected)
    yield "descriptors made on the device", c
