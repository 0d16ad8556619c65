"""CUDA tensors and pinned memory among several processes."""

import torch
import torch.multiprocessing as mp
from torch.utils.data import DataLoader, Dataset, TensorDataset

from cases.context import check_worker_context
from cases.torch_support import begin


class MadeOnDevice(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        item = torch.arange(1024.0, device="cuda") * index
        check_worker_context()
        return item


def loader_workers():
    begin()
    # The workers persist because a tensor must not outlive the process that made it.
    loader = DataLoader(
        MadeOnDevice(),
        batch_size=None,
        num_workers=2,
        multiprocessing_context="spawn",
        persistent_workers=True,
        timeout=60,
    )
    items = [item.clone() for item in loader]
    assert all(item.is_cuda for item in items)
    assert torch.equal(torch.stack(items).cpu(), torch.arange(8.0).outer(torch.arange(1024.0)))
    yield "items", items


def pinned_loader():
    """The usual loader: its workers are forked after CUDA has started, and do not use it."""
    begin()
    data, batches = torch.randn(256, 100), []
    scale = torch.full((100,), 2.0, device="cuda")
    loader = DataLoader(
        TensorDataset(data), 32, num_workers=2, pin_memory=True, multiprocessing_context="fork"
    )
    for (batch,) in loader:
        assert batch.is_pinned()
        batches.append(batch.cuda(non_blocking=True) * scale)
    assert torch.equal(torch.cat(batches).cpu(), 2 * data)
    yield "batches", batches


def borrower(pipe):
    tensor, written = pipe.recv()
    written.wait()
    tensor.mul_(2)
    answer = tensor + 1
    torch.cuda.synchronize()
    del tensor, written
    pipe.send(answer)
    pipe.recv()
    check_worker_context()


def shared_tensors():
    begin()
    # A queue would pickle in a background thread, where a failure becomes a hang.
    pipe, far_end = mp.Pipe()
    other = mp.get_context("spawn").Process(target=borrower, args=(far_end,), daemon=True)
    other.start()
    far_end.close()
    start = torch.randn(3, 1000)
    tensor, written = start.cuda(), torch.cuda.Event(interprocess=True)
    written.record()
    pipe.send((tensor[1], written))
    answer = pipe.recv().cpu()
    pipe.send("done")
    other.join()
    assert other.exitcode == 0
    start[1] *= 2
    assert torch.equal(tensor.cpu(), start) and torch.equal(answer, start[1] + 1)
    yield "written by the other", tensor
    yield "made by the other", answer
