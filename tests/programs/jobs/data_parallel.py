"""Trains with nn.DataParallel: one process, with a thread for each visible device."""

import copy

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.utils import parameters_to_vector

BATCH = 251  # A prime, so the devices get unequal shares.


def train(model):
    like = next(model.parameters())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for x, y in zip(images.split(BATCH), labels.split(BATCH), strict=False):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x.to(like)), y.to(like.device)).backward()
        optimizer.step()
    return parameters_to_vector(model.parameters()).detach().cpu().double()


def note_device(module, inputs):
    """Runs in each replica's thread, where input, weights and current device must agree."""
    assert inputs[0].device.index == module.weight.device.index == torch.cuda.current_device()
    used.add(inputs[0].device.index)


torch.backends.cudnn.allow_tf32 = False
digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 8 - 1
labels = torch.tensor(digits.target)
torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(1, 16, 3, padding=1),
    nn.GroupNorm(4, 16),
    nn.GELU(),
    nn.Flatten(),
    nn.Linear(16 * 8 * 8, 10),
)

on_cpu = train(copy.deepcopy(model).double())
on_one = train(copy.deepcopy(model).cuda())
used = set()
model[0].register_forward_pre_hook(note_device)
on_all = train(nn.DataParallel(model.cuda()))

assert used == set(range(torch.cuda.device_count())), f"only devices {sorted(used)} took part"
torch.testing.assert_close(on_one, on_cpu, rtol=0, atol=1e-4)
torch.testing.assert_close(on_all, on_one, rtol=0, atol=1e-4)
print(f"ok data_parallel {len(used)}")
