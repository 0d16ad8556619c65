"""Many features of distributed PyTorch in one job, since ranks are slow to start.

Start four ranks on four devices with torchrun.
"""

import os

import torch
import torch.distributed as dist
from support import (
    RATE,
    assert_state,
    batches,
    check_ddp,
    make_model,
    run_checks,
    share,
    step,
    trained_on_cpu,
)
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel


def device_count():
    assert count_before_init == world, f"NVML counts {count_before_init} devices"
    assert torch._C._cuda_getDeviceCount() == world, "the runtime disagrees with NVML"
    for index in range(world):
        assert torch.cuda.get_device_properties(index).total_memory > 0
        tensor = torch.arange(100, device=f"cuda:{index}") * 2
        assert tensor.device.index == index
        assert torch.equal(tensor.to(rank).cpu(), torch.arange(100) * 2)
    assert torch.cuda.current_device() == rank


def ordinal_past_count():
    try:
        torch.cuda.set_device(world)
    except RuntimeError as error:
        assert "invalid device ordinal" in str(error), error
    else:
        torch.cuda.set_device(rank)
        raise AssertionError(f"cuda:{world} was accepted")
    assert torch.cuda.current_device() == rank
    assert torch.ones(5, device="cuda").sum().item() == 5


def object_collectives():
    def object_of(owner):
        return {"rank": owner, "text": "x" * (1 + 1000 * owner)}

    everyone, last = [object_of(owner) for owner in range(world)], world - 1
    dist.all_gather_object(got := [None] * world, object_of(rank))
    assert got == everyone
    dist.broadcast_object_list(got := [object_of(rank), rank], src=last)
    assert got == [object_of(last), last]
    dist.gather_object(object_of(rank), got := [None] * world if rank == 1 else None, dst=1)
    assert rank != 1 or got == everyone
    dist.scatter_object_list(got := [None], everyone if rank == 0 else None, src=0)
    assert got == [object_of(rank)]
    if rank % 2 == 0:
        dist.send_object_list([object_of(rank)], dst=rank + 1)
    else:
        dist.recv_object_list(got := [None], src=rank - 1)
        assert got == [object_of(rank - 1)]


def sync_batch_norm():
    model = make_model(lambda: nn.BatchNorm1d(64))
    want = trained_on_cpu(model)
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model).cuda()
    ddp = DistributedDataParallel(model, device_ids=[rank])
    for x, y in batches():
        mse_loss(ddp(share(x).cuda()), share(y).cuda()).backward()
        step(model)
    assert_state(model.state_dict(), want)


def no_sync():
    model = make_model()
    want = trained_on_cpu(model)
    ddp = DistributedDataParallel(model.cuda(), device_ids=[rank])
    for x, y in batches():
        (x1, x2), (y1, y2) = share(x).cuda().chunk(2), share(y).cuda().chunk(2)
        with ddp.no_sync():
            (mse_loss(ddp(x1), y1) / 2).backward()
        local = model[0].weight.grad
        dist.all_gather(everyone := [torch.empty_like(local) for _ in range(world)], local)
        assert not torch.equal(everyone[0], everyone[1]), "no_sync reduced the gradients"
        (mse_loss(ddp(x2), y2) / 2).backward()
        step(model)
    assert_state(model.state_dict(), want)


def tensor_parallel():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    model = make_model()
    want = trained_on_cpu(model)
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    parallelize_module(model.cuda(), init_device_mesh("cuda", (world,)), plan)
    assert len(model[0].weight.to_local()) == 64 // world
    for x, y in batches():
        mse_loss(model(x.cuda()), y.cuda()).backward()
        step(model)
    assert_state({name: part.full_tensor() for name, part in model.state_dict().items()}, want)


def two_ranks_on_one_ordinal():
    with torch.cuda.device(rank // 2):
        check_ddp(dist.new_group())


def lightning_ddp():
    import lightning as pl
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment
    from torch.utils.data import DataLoader

    class Regression(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = make_model()

        def training_step(self, batch, _):
            assert batch[0].device == torch.device("cuda", rank)
            return mse_loss(self.layers(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), RATE)

    model = Regression()
    want = trained_on_cpu(model.layers)
    trainer = pl.Trainer(
        accelerator="cuda",
        devices=world,
        strategy="ddp",
        max_epochs=1,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
        plugins=[TorchElasticEnvironment()],
    )
    trainer.fit(model, DataLoader([(share(x), share(y)) for x, y in batches()], batch_size=None))
    assert_state(model.layers.state_dict(), want)


count_before_init = torch.cuda.device_count()
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
run_checks(
    device_count,
    ordinal_past_count,
    object_collectives,
    sync_batch_norm,
    no_sync,
    tensor_parallel,
    two_ranks_on_one_ordinal,
    lightning_ddp,
)
