"""The PyTorch side of the workers of `ctxbroker-bench neighbours`."""

import ctypes
import os
import time
from collections.abc import Callable
from pathlib import Path

import torch

import torch_jobs
from messages import Order, Outcome
from torch_jobs import DEVICE, Job, version, warm_up

__all__ = ["prepare", "version", "warm_up"]


class Newcomer(torch_jobs.Infer):
    """Is ready after its first step."""

    WARM_UP_STEPS = 1


class Server(torch_jobs.Infer):
    """Answers requests until the order's meeting file exists."""

    def warm_up(self, order: Order) -> None:
        self.stop = Path(order.meeting_file)
        super().warm_up(order)

    def run(self, until: float) -> Outcome:
        ends = [time.monotonic()]
        while not self.stop.exists():
            self.step()
            ends.append(time.monotonic())
        return Outcome(0, torch_jobs.checksum(self.scores), ends)


class NewModel(torch_jobs.Gpt):
    """Shares few kernels with the server, and is small enough to leave it the GPU."""

    BATCH = (2, 64, 768)
    WARM_UP_STEPS = 1


class LongKernels:
    """Keeps kernels of one second queued, each of one thread, until the meeting file exists."""

    def warm_up(self, order: Order) -> None:
        self.stop = Path(order.meeting_file)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        trial_cycles = 50_000_000
        for _ in range(2):
            start.record()
            torch.cuda._sleep(trial_cycles)
            end.record()
            end.synchronize()
        self.cycles = int(trial_cycles * 1000 / start.elapsed_time(end))

    def queue_one(self) -> torch.cuda.Event:
        torch.cuda._sleep(self.cycles)
        return torch.cuda.current_stream().record_event()

    def run(self, until: float) -> Outcome:
        ends, queued = [time.monotonic()], [self.queue_one()]
        while queued:
            if not self.stop.exists():
                queued.append(self.queue_one())
            queued.pop(0).synchronize()
            ends.append(time.monotonic())
        return Outcome(0, step_ends=ends)


class CompilesPtx:
    KERNELS, ROUNDS = 8, 300

    def warm_up(self, order: Order) -> None:
        torch.empty(1, device=DEVICE)
        salt = time.time_ns() + os.getpid()  # Keeps the code out of every cache.
        lines = [".version 7.8", ".target sm_75", ".address_size 64"]
        for kernel in range(self.KERNELS):
            lines += [f".visible .entry f{kernel}(.param .u64 p) {{ .reg .u64 a, b, c;"]
            lines += ["ld.param.u64 a, [p]; ld.u64 b, [a];"]
            lines += [
                f"mad.lo.u64 b, b, b, {salt + kernel + i}; shr.u64 c, b, 7; xor.b64 b, b, c;"
                for i in range(self.ROUNDS)
            ]
            lines += ["st.u64 [a], b; ret; }"]
        driver, module = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        if status := driver.cuModuleLoadData(ctypes.byref(module), "\n".join(lines).encode()):
            raise RuntimeError(f"cuModuleLoadData failed with {status}")

    def run(self, until: float) -> Outcome:
        return Outcome(0)


class PinsMemory:
    def warm_up(self, order: Order) -> None:
        self.memory = torch.empty(2 << 30, dtype=torch.uint8, pin_memory=True)
        self.memory[-(40 << 20) :].to(DEVICE, non_blocking=True)

    def run(self, until: float) -> Outcome:
        return Outcome(0)


JOBS: dict[str, Callable[[], Job]] = {
    "server": Server,
    "long-kernels": LongKernels,
    "same-model": Newcomer,
    "new-model": NewModel,
    "ptx": CompilesPtx,
    "pin": PinsMemory,
}


def prepare(name: str) -> Job:
    return torch_jobs.prepare(name, JOBS)
