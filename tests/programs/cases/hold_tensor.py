"""One process of the memory measurement."""

import os
import time

import torch


def hold_tensor(release_file):
    tensor = torch.randn(1, device="cuda")
    value = tensor.item()
    yield {"tensor_mib": torch.cuda.memory_reserved() >> 20}
    while not os.path.exists(release_file):
        time.sleep(0.05)
    assert tensor.item() == value
