"""Training under the profiler, whose CUPTI expects NVIDIA's own driver."""

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from cases.torch_support import begin, descend, small_classifier


def profiled():
    begin()
    model, x, y = small_classifier()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        losses = [descend(model, x, y).item() for _ in range(5)]
    yield "losses", losses
    events = profiler.events()
    assert any(event.name == "aten::addmm" for event in events), "no operator was recorded"
    on_device = [event.name for event in events if event.device_type == DeviceType.CUDA]
    kernels = sum(not name.startswith(("Memcpy", "Memset")) for name in on_device)
    yield {"note": f"{kernels} kernel events"}
    yield "afterwards", [descend(model, x, y), *model.parameters()]
