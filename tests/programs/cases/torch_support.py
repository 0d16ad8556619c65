"""What the PyTorch programs have in common."""

import torch
import torch.nn.functional as F
from torch import nn


def begin():
    # Unlike use_deterministic_algorithms, this does not spend seconds importing the compiler.
    torch.set_deterministic_debug_mode("error")
    torch.manual_seed(0)


def small_classifier():
    """Returns a model, a batch and its labels."""
    model = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 10)).cuda()
    return model, torch.randn(64, 784).cuda(), torch.randint(10, (64,)).cuda()


def train(model, loss_of, steps, mixed_precision=False):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=mixed_precision):
            loss = loss_of()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[0] != losses[-1], "the model did not change"
    yield "losses", losses
    yield "parameters", list(model.parameters())


def descend(model, x, y):
    """One step with no optimizer, as optimizers import the compiler too."""
    loss = F.cross_entropy(model(x), y)
    parameters = list(model.parameters())
    for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
        parameter.detach().sub_(gradient, alpha=0.05)
    return loss.detach()
