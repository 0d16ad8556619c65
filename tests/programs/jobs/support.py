"""What the jobs with several checks have in common."""

import copy
import sys
import traceback

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss

STEPS, BATCH, WIDTH, RATE = 4, 48, 16, 0.1


def say(line):
    """One write, so that the lines of several ranks do not mix."""
    sys.stdout.write(line + "\n")
    sys.stdout.flush()


def make_model(middle=nn.Tanh):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, 64), middle(), nn.Linear(64, WIDTH))


def batches():
    """The same global batches on every rank."""
    return torch.randn(STEPS, 2, BATCH, WIDTH, generator=torch.Generator().manual_seed(1))


def share(batch):
    return batch[dist.get_rank() :: dist.get_world_size()]


def step(model):
    """SGD with no optimizer, as optimizers spend seconds importing the compiler."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.sub_(parameter.grad, alpha=RATE)
            parameter.grad = None


def trained_on_cpu(model):
    model = copy.deepcopy(model).double()
    for x, y in batches().double():
        mse_loss(model(x), y).backward()
        step(model)
    return model.state_dict()


def assert_state(got, want):
    got = {name: tensor.cpu() for name, tensor in got.items()}
    torch.testing.assert_close(got, dict(want), rtol=0, atol=1e-5, check_dtype=False)


def check_ddp(group=None):
    """Trains on the current device."""
    model = make_model()
    want = trained_on_cpu(model)
    ddp = nn.parallel.DistributedDataParallel(model.cuda(), process_group=group)
    for x, y in batches():
        mse_loss(ddp(share(x).cuda()), share(y).cuda()).backward()
        step(model)
    assert_state(model.state_dict(), want)


def run_checks(*checks):
    """Goes on after a failure. Gloo gathers the outcomes, since NCCL is under test."""
    jury, failed = dist.new_group(backend="gloo"), False
    for check in checks:
        failures = torch.zeros(1)
        try:
            check()
        except Exception:
            say(f"rank {dist.get_rank()} failed {check.__name__}:\n{traceback.format_exc()}")
            failures += 1
        dist.all_reduce(failures, group=jury)
        failed |= bool(failures)
        if dist.get_rank() == 0:
            say(f"{'failed' if failures else 'ok'} {check.__name__}")
    dist.destroy_process_group()
    sys.exit(int(failed))
