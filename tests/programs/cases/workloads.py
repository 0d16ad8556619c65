"""Ordinary PyTorch jobs."""

import torch
import torch.nn.functional as F
from torch import nn

from cases.torch_support import begin, small_classifier, train


def minimal():
    begin()
    yield "number", torch.randn(1, device="cuda").item()


def mlp():
    begin()
    model, x, y = small_classifier()
    yield from train(model, lambda: F.cross_entropy(model(x), y), steps=100)


def resnet():
    import torchvision

    begin()
    model = torchvision.models.resnet50().cuda()
    x, y = torch.randn(8, 3, 96, 96).pin_memory(), torch.randint(1000, (8,)).cuda()

    def loss():
        return F.cross_entropy(model(x.cuda(non_blocking=True)), y)

    yield from train(model, loss, steps=4, mixed_precision=True)


def gpt():
    begin()
    words, width = 4096, 256
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    parts = nn.Embedding(words, width), nn.TransformerEncoder(layer, 3), nn.Linear(width, words)
    model, x = nn.Sequential(*parts).cuda(), torch.randint(words, (8, 512)).cuda()

    def loss():
        return F.cross_entropy(model(x).flatten(0, 1), x.flatten())

    yield from train(model, loss, steps=8, mixed_precision=True)


def fft():
    begin()
    x = torch.randn(256, 256)
    spectrum = torch.fft.rfft2(x.cuda())
    torch.testing.assert_close(spectrum.cpu(), torch.fft.rfft2(x), rtol=0, atol=1e-2)
    yield "rfft2", spectrum
    yield "irfft2", torch.fft.irfft2(spectrum)
    yield "prime length", torch.fft.fft(torch.randn(4, 1009, dtype=torch.complex128).cuda())


def misc():
    begin()
    a = torch.randn(256, 256).cuda()
    yield "svdvals", torch.linalg.svdvals(a)
    # cuSPARSE sums in no fixed order, which whole numbers do not show.
    yield "sparse product", a.round().to_sparse_csr() @ a.round()
    yield "sort", a.flatten().sort()
    yield "i0e", torch.special.i0e(a)
    yield "lstm", nn.LSTM(256, 64).cuda()(a[None])
    eager = (a @ a).relu()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = (a @ a).relu()
    graph.replay()
    torch.testing.assert_close(replayed, eager, rtol=0, atol=1e-2)
    yield "graph", replayed
