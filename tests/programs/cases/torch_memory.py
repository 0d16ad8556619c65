"""PyTorch's allocators. The catalog chooses one through the environment."""

import torch

from cases.torch_support import begin, descend, small_classifier

MIB = 1 << 20


def churn():
    """Grows, frees, trims and regrows on two streams. What is kept must stay intact."""
    model, x, y = small_classifier()
    yield "losses", [descend(model, x, y) for _ in range(10)]
    streams, kept = [torch.cuda.current_stream(), torch.cuda.Stream()], []
    for step, mib in enumerate([1, 30, 3, 70, 21, 130, 2, 45]):
        with torch.cuda.stream(streams[step % 2]):
            scratch = torch.full((mib * MIB,), step, dtype=torch.uint8, device="cuda")
            kept.append(scratch[::3] + 1)
            del scratch
        if step % 3 == 2:
            torch.cuda.empty_cache()
    torch.cuda.synchronize()
    assert all(tensor.eq(step + 1).all() for step, tensor in enumerate(kept))
    reserved = torch.cuda.memory_reserved()
    kept.clear()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < reserved, "nothing was given back"

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = ((x + 1) * 2).relu()
    graph.replay()
    assert torch.equal(result, ((x + 1) * 2).relu())
    yield "graph", result


def malloc_async():
    begin()
    assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    yield from churn()


def expandable_segments():
    begin()
    tensor = torch.ones(MIB, device="cuda")
    assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
    yield from churn()
    yield "first tensor", tensor


def out_of_memory():
    begin()
    model, x, y = small_classifier()
    yield "before", descend(model, x, y)
    # More than the GPU has, so that the request takes nothing from the other programs.
    impossible = 2 * torch.cuda.mem_get_info()[1]
    try:
        torch.empty(impossible, dtype=torch.uint8, device="cuda")
    except torch.OutOfMemoryError:
        pass
    else:
        raise AssertionError("an impossible allocation succeeded")
    assert torch.ones(64 * MIB, dtype=torch.uint8, device="cuda").all()
    yield "after", descend(model, x, y)
