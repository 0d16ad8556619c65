"""A sweep over learning rates that gives each trial a device of its own.

ctxbroker run --devices 4 -- python sweep.py
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import nn

RATES = [0.0001, 0.001, 0.01, 0.1]


def trial(index: int, rate: float) -> float:
    device = torch.device("cuda", index)
    torch.manual_seed(0)
    model = nn.Linear(8, 1).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    for _ in range(50):
        x = torch.randn(64, 8, device=device)
        loss = nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return float(loss.item())


def main() -> None:
    with ProcessPoolExecutor(len(RATES), multiprocessing.get_context("fork")) as pool:
        losses = list(pool.map(trial, range(len(RATES)), RATES))
    loss, rate = min(zip(losses, RATES, strict=True))
    assert loss < 1e-4
    print(f"best rate {rate}, loss {loss:.1e}")


if __name__ == "__main__":
    main()
