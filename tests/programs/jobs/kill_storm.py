"""Kills 200 PyTorch processes at random points, beside one that checks its results."""

import multiprocessing
import os
import random
import signal
import time

import torch
import torch.distributed as dist
from support import make_model, say, step
from torch.nn.functional import mse_loss

KILLS, AT_ONCE = 200, 10
fork = multiprocessing.get_context("fork")


def train(ready):
    model, x = make_model().cuda(), torch.randn(256, 16).pin_memory()
    while True:
        batch = x.cuda(non_blocking=True)
        mse_loss(model(batch), batch).backward()
        step(model)
        ready()


def allocate(ready):
    while True:
        torch.ones(random.randrange(1, 1 << 24), device=0).sum()
        torch.cuda.empty_cache()
        ready()


def all_reduce(ready):
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    values = torch.ones(1 << 18, device=0)
    while True:
        dist.all_reduce(values)
        ready()


def bystand(stop, rounds):
    x = torch.randint(-4, 5, (256, 256)).float()
    want = x @ x
    while not stop.value:
        assert torch.equal((x.cuda() @ x.cuda()).cpu(), want)
        torch.cuda.empty_cache()
        rounds.value += 1


def kill_some(count, seed):
    """Half die while they start and load code, and half in their loops."""
    chance = random.Random(seed)
    for index in range(count):
        working = fork.RawValue("b")
        life = chance.choice([train, allocate, all_reduce])
        victim = fork.Process(target=life, args=(lambda w=working: setattr(w, "value", 1),))
        victim.start()
        while index % 2 and not working.value and victim.is_alive():
            time.sleep(0.005)
        time.sleep(chance.uniform(0, 0.05 if index % 2 else 0.8))
        os.kill(victim.pid, signal.SIGKILL)
        victim.join()
        assert victim.exitcode == -signal.SIGKILL, f"{life.__name__} failed by itself"


def main():
    torch.set_num_threads(1)
    stop, rounds = fork.RawValue("b"), fork.RawValue("q")
    bystander = fork.Process(target=bystand, args=(stop, rounds), daemon=True)
    bystander.start()
    killers = [fork.Process(target=kill_some, args=(KILLS // AT_ONCE, i)) for i in range(AT_ONCE)]
    for killer in killers:
        killer.start()
    for killer in killers:
        killer.join()
    stop.value = 1
    bystander.join()
    assert [process.exitcode for process in [bystander, *killers]] == [0] * (AT_ONCE + 1)
    assert rounds.value > 0
    say(f"ok kill_storm {rounds.value}")


if __name__ == "__main__":
    main()
