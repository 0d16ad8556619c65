"""Checks every c10d tensor collective against exact values from the CPU. Start it with torchrun."""

import functools
import itertools
import os

import torch
import torch.distributed as dist
from torch.distributed import P2POp, ReduceOp

DTYPES = [
    torch.float32,
    torch.float64,
    torch.float16,
    torch.bfloat16,
    torch.int32,
    torch.int64,
    torch.uint8,
    torch.bool,
]
FOLDS = [
    (ReduceOp.SUM, torch.sum),
    (ReduceOp.PRODUCT, torch.prod),
    (ReduceOp.MIN, torch.amin),
    (ReduceOp.MAX, torch.amax),
]


def cases(data, group, me, size):
    """Yields (name, output, expected, work). data[i, j] is what rank i holds for rank j."""
    mine, total, root, before = (
        data[me].cuda(),
        data.sum(0).to(data.dtype),
        size - 1,
        (me - 1) % size,
    )
    how, own = {"group": group, "async_op": True}, mine[0]
    blank = functools.partial(torch.full_like, fill_value=7, device="cuda")
    for op, fold in FOLDS + [(ReduceOp.AVG, torch.mean)] * (
        data.is_floating_point() and size in (1, 2, 4, 8)
    ):
        yield (
            f"all_reduce {op}",
            (out := mine.clone()),
            fold(data, 0),
            dist.all_reduce(out, op, **how),
        )
    yield "broadcast", (out := mine.clone()), data[root], dist.broadcast(out, group_src=root, **how)
    yield (
        "reduce",
        (out := mine.clone()),
        total if me == root else None,
        dist.reduce(out, group_dst=root, **how),
    )
    yield "all_gather", (out := blank(mine)), data[:, 0], dist.all_gather(list(out), own, **how)
    yield (
        "all_gather_into_tensor",
        (out := blank(mine)),
        data[:, 0],
        dist.all_gather_into_tensor(out, own[None], **how),
    )
    yield (
        "reduce_scatter",
        (out := blank(own)),
        total[me],
        dist.reduce_scatter(out, list(mine), **how),
    )
    yield (
        "reduce_scatter_tensor",
        (out := blank(own)),
        total[me],
        dist.reduce_scatter_tensor(out[None], mine, **how),
    )
    out, parts = (blank(mine), list(mine)) if me == root else (None, None)
    yield (
        "gather",
        out,
        parts and data[:, 0],
        dist.gather(own, parts and list(out), group_dst=root, **how),
    )
    yield (
        "scatter",
        (out := blank(own)),
        data[root, me],
        dist.scatter(out, parts, group_src=root, **how),
    )
    yield (
        "all_to_all",
        (out := blank(mine)),
        data[:, me],
        dist.all_to_all(list(out), list(mine), **how),
    )
    yield (
        "all_to_all_single",
        (out := blank(mine)),
        data[:, me],
        dist.all_to_all_single(out, mine, **how),
    )
    rows = [(me + peer) % 3 for peer in range(size)]  # Uneven, and some ranks exchange nothing.
    sent, want = (part.repeat_interleave(torch.tensor(rows), 0) for part in (data[me], data[:, me]))
    yield (
        "uneven all_to_all",
        (out := blank(want)),
        want,
        dist.all_to_all_single(out, sent.cuda(), rows, rows, **how),
    )
    yield "blocking all_reduce", (out := mine.clone()), total, dist.all_reduce(out, group=group)
    if size > 1:
        ring = [
            P2POp(dist.isend, mine, group=group, group_peer=(me + 1) % size),
            P2POp(dist.irecv, out := blank(mine), group=group, group_peer=before),
        ]
        yield from (("ring", out, data[before], work) for work in dist.batch_isend_irecv(ring))
        relayed = mine.clone()  # Rank 0's tensor travels down the line.
        if me > 0:
            dist.recv(relayed, group=group, group_src=me - 1)
        if me < root:
            dist.send(relayed, group=group, group_dst=me + 1)
        yield "send and recv", relayed, data[0], None


torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl", device_id=torch.device("cuda", torch.cuda.current_device()))
rank, world, checked = dist.get_rank(), dist.get_world_size(), 0
halves = [dist.new_group(list(range(first, world, 2))) for first in range(min(world, 2))]
torch.manual_seed(0)  # Every rank draws the same data. Small integers keep all results exact.
for group, dtype, length in itertools.product(
    [dist.group.WORLD, halves[rank % 2]], DTYPES, [1, 1021, 65537]
):
    size = dist.get_world_size(group)
    data = (
        torch.randint(-2, 3, (size, size, length))
        .mul(2**55 + 1 if dtype == torch.int64 else 1)
        .to(dtype)
    )
    started = list(cases(data, group, dist.get_rank(group), size))  # All are in flight together.
    for work in filter(None, (case[3] for case in started)):
        work.wait()
    for name, out, want, _ in started:
        assert want is None or torch.equal(out.cpu(), want.to(dtype)), (
            f"{name}: {dtype} x {length}, {size} ranks"
        )
        checked += want is not None
dist.barrier()
dist.destroy_process_group()
if rank == 0:
    print(f"ok collectives {checked}")
