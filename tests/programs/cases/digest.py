"""Hashes the bytes of nested tensors, arrays and plain values."""

import hashlib
import sys

import numpy as np


def is_tensor(value):
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def leaves(value):
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    elif is_tensor(value):
        yield value.detach().cpu().to_dense().resolve_conj().resolve_neg()
    elif hasattr(value, "__array__"):
        yield np.asarray(value)
    else:
        yield value


def bytes_of(leaf):
    if is_tensor(leaf):
        # A new tensor, since contiguous() keeps the odd strides of a single element.
        flat = leaf.new_empty(leaf.numel()).copy_(leaf.reshape(-1))
        return flat.view(sys.modules["torch"].uint8).numpy().tobytes()
    return leaf.tobytes() if isinstance(leaf, np.ndarray) else repr(leaf).encode()


def digest(value):
    state = hashlib.sha256()
    for leaf in leaves(value):
        state.update(f"{getattr(leaf, 'dtype', '')}{getattr(leaf, 'shape', '')};".encode())
        state.update(bytes_of(leaf))
    return state.hexdigest()[:16]


def is_finite(value):
    return all(
        leaf.isfinite().all() if is_tensor(leaf) else np.isfinite(leaf).all()
        for leaf in leaves(value)
        if is_tensor(leaf) or isinstance(leaf, np.ndarray | float)
    )
