"""cuSOLVER, cuDNN and fused attention, through PyTorch."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from cases.torch_support import begin


def linalg():
    begin()
    for label, shape in ("single", (96, 96)), ("batched", (5, 16, 16)):
        a, b = torch.randn(2, *shape, dtype=torch.float64).cuda()
        positive = a @ a.mT + torch.eye(shape[-1]).cuda()
        solution = torch.linalg.solve(a, b)
        torch.testing.assert_close(a @ solution, b)
        yield f"{label} solve", solution
        for name in "inv", "qr", "svd", "lu_factor", "slogdet", "pinv", "matrix_exp":
            yield f"{label} {name}", getattr(torch.linalg, name)(a)
        yield f"{label} cholesky", torch.linalg.cholesky(positive)
        yield f"{label} eigh", torch.linalg.eigh(positive)
        yield f"{label} lstsq", torch.linalg.lstsq(a, b).solution
        yield f"{label} triangular", torch.linalg.solve_triangular(positive.triu(), b, upper=True)


def rnn():
    begin()
    for kind, dtype in (nn.LSTM, torch.float32), (nn.GRU, torch.float16), (nn.RNN, torch.float32):
        model = kind(32, 64, num_layers=2, dropout=0.1, bidirectional=True).cuda().to(dtype)
        x = torch.randn(20, 4, 32).cuda().to(dtype)
        output, state = model(x)
        assert "Cudnn" in output.grad_fn.name(), output.grad_fn.name()
        packed, _ = model(nn.utils.rnn.pack_padded_sequence(x, [20, 15, 9, 2]))
        (output.float().square().mean() + packed.data.float().square().mean()).backward()
        yield kind.__name__, [output, state, packed.data, [p.grad for p in model.parameters()]]


def attention(backend, length):
    inputs = [torch.randn(2, 4, length, 64).cuda().bfloat16().requires_grad_() for _ in range(3)]
    for causal in False, True:
        with sdpa_kernel(backend):
            output = F.scaled_dot_product_attention(*inputs, is_causal=causal)
        expected = F.scaled_dot_product_attention(
            *(each.detach().cpu().float() for each in inputs), is_causal=causal
        )
        torch.testing.assert_close(output.cpu().float(), expected, rtol=0, atol=0.05)
        yield f"forward causal={causal}", output
        yield f"backward causal={causal}", torch.autograd.grad(output.square().sum(), inputs)


def flash_attention():
    begin()
    yield from attention(SDPBackend.FLASH_ATTENTION, length=512)


def cudnn_attention():
    # Deterministic mode rules this backend out, as its gradients are summed atomically over blocks
    # of keys. With a single block they are repeatable.
    torch.manual_seed(0)
    yield from attention(SDPBackend.CUDNN_ATTENTION, length=64)
