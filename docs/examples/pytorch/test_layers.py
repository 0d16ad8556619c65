"""GPU tests in parallel, including tests that need two devices.

ctxbroker run --devices 2 -- python -m pytest -n 4 test_layers.py
"""

import pytest
import torch
from torch import nn


@pytest.mark.parametrize("width", [1, 7, 64, 1000])
def test_matches_the_cpu(width: int) -> None:
    layer, x = nn.Linear(width, 4), torch.randn(8, width)
    expected = layer(x)
    torch.testing.assert_close(layer.cuda()(x.cuda()).cpu(), expected, rtol=0, atol=1e-4)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("width", [1, 7, 64, 1000])
def test_spans_two_devices(width: int) -> None:
    first, second, x = nn.Linear(4, width), nn.Linear(width, 4), torch.randn(8, 4)
    expected = second(first(x))
    hidden = first.to("cuda:0")(x.to("cuda:0"))
    got = second.to("cuda:1")(hidden.to("cuda:1"))
    torch.testing.assert_close(got.cpu(), expected, rtol=0, atol=1e-4)
