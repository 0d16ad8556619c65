"""A pool of inference workers, each a process with its own model.

ctxbroker run -- python inference.py
"""

import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import nn

WORKERS, REQUESTS = 16, 256


@functools.cache
def load_model(device: str) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 1)).to(device).eval()


def answer(request: int, device: str = "cuda") -> float:
    with torch.no_grad():
        return float(load_model(device)(torch.full((1, 32), request / REQUESTS, device=device)))


def main() -> None:
    # Forked workers need not import PyTorch again. The parent must not have used CUDA.
    with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("fork")) as pool:
        answers = list(pool.map(answer, range(REQUESTS)))
    assert all(abs(got - answer(request, "cpu")) < 1e-4 for request, got in enumerate(answers))
    print(f"{WORKERS} workers answered {len(answers)} requests")


if __name__ == "__main__":
    main()
