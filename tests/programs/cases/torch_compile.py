"""torch.compile, with and without CUDA graphs."""

import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

from cases.torch_support import begin, small_classifier, train


def train_compiled(mode):
    begin()
    torch.use_deterministic_algorithms(True)  # Also keeps timings out of the choice of kernels.
    model, x, y = small_classifier()
    fast = torch.compile(model, mode=mode, fullgraph=True)
    yield from train(model, lambda: F.cross_entropy(fast(x), y), steps=30)
    assert counters["stats"]["unique_graphs"] > 0, "nothing was compiled"


def compiled():
    yield from train_compiled("default")


def reduce_overhead():
    from torch._inductor.cudagraph_trees import get_manager

    yield from train_compiled("reduce-overhead")
    manager = get_manager(0, create_if_none_exists=False)
    assert manager is not None and any(manager.roots.values()), "no CUDA graph was recorded"
