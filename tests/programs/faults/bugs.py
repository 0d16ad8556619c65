"""PyTorch code that faults the GPU if `bad` is true, and runs the same kernels either way."""

import torch
import torch.nn.functional as F

ROWS = 100
ILLEGAL_ADDRESS_ERROR = "an illegal memory access"
UNMAPPED_ADDRESS = 4096


def ones(*shape):
    return torch.ones(*shape, device="cuda", requires_grad=True)


def indices(value, count=64):
    return torch.full((count,), value, device="cuda")


def delay(bad):
    """Keeps the stream busy for about 10 ms, so that what follows is queued before it runs."""
    torch.cuda._sleep(20_000_000 if bad else 1)


def bad_labels(bad):
    F.cross_entropy(ones(64, ROWS), indices(ROWS if bad else 5)).backward()


def bad_token(bad):
    F.embedding(indices(ROWS if bad else 5), ones(ROWS, 768)).sum()


def million_bad_indices(bad):
    ones(ROWS, 8)[indices(ROWS if bad else 5, 1 << 20)].sum()


def queued_backward(bad):
    """The forward pass asserts. The backward pass has no check, and writes 768 GiB too far."""
    delay(bad)
    F.embedding(indices(1 << 28 if bad else 5), ones(ROWS, 768)).sum().backward()


def illegal_address(bad):
    own = torch.empty(256, device="cuda")
    address = UNMAPPED_ADDRESS if bad else own.data_ptr()
    storage = torch._C._construct_storage_from_data_pointer(address, own.device, own.nbytes)
    own.new_empty(0).set_(storage, 0, own.shape).fill_(1)
