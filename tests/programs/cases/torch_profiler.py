"""Training under the profiler, which reads the kernels through CUPTI."""

import json

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from cases.torch_support import begin, descend, small_classifier


def train_under_profiler(model, x, y):
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        losses = [descend(model, x, y).item() for _ in range(5)]
    return losses, profiler.events()


def profiled():
    """The profiler records the operators, and changes no result."""
    begin()
    model, x, y = small_classifier()
    losses, events = train_under_profiler(model, x, y)
    yield "losses", losses
    assert any(event.name == "aten::addmm" for event in events), "no operator was recorded"
    yield "afterwards", [descend(model, x, y), *model.parameters()]


def profiled_kernels():
    begin()
    _, events = train_under_profiler(*small_classifier())
    on_device = [event.name for event in events if event.device_type == DeviceType.CUDA]
    kernels = [name for name in on_device if not name.startswith(("Memcpy", "Memset"))]
    assert kernels, "the profiler saw no kernel"
    yield "kernels", json.dumps(sorted(kernels)).encode()
    # PyTorch also gives kernels to a record of CUPTI's overhead that has an operator's number.
    operators = [event for event in events if event.name.startswith("aten::")]
    ties = sorted((event.name, kernel.name) for event in operators for kernel in event.kernels)
    assert ties, "no operator has a kernel"
    yield "operators", json.dumps([tie for tie in ties if tie[1] in kernels]).encode()
