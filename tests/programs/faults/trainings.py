"""The seven kinds of training that the busy jobs do. A run of each ends with the same bits."""

import torch
import torch._dynamo  # Or DDP would import it in each rank.
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch_setup import capture, join_pair

BATCHES, BATCH, WIDTH, CLASSES, RATE = 8, 64, 256, 10, 0.05


def classifier(*middle):
    return nn.Sequential(nn.Linear(WIDTH, 256), nn.Tanh(), *middle, nn.Linear(256, CLASSES))


class Training:
    def __init__(self):
        self.model = self.make_model().cuda()
        self.parameters = list(self.model.parameters())
        self.initial = [parameter.detach().clone() for parameter in self.parameters]
        self.inputs = self.make_inputs().cuda()
        self.labels = torch.randint(CLASSES, (BATCHES, BATCH)).cuda()

    def make_model(self):
        return classifier()

    def make_inputs(self):
        return torch.randn(BATCHES, BATCH, WIDTH)

    def reset(self):
        torch.cuda.manual_seed(0)
        for parameter, initial in zip(self.parameters, self.initial, strict=True):
            parameter.detach().copy_(initial)

    def gradients(self, loss):
        return torch.autograd.grad(loss, self.parameters)

    def descend(self, x, y):
        loss = F.cross_entropy(self.model(x), y)
        for parameter, gradient in zip(self.parameters, self.gradients(loss), strict=True):
            parameter.detach().sub_(gradient, alpha=RATE)
        return loss.detach()

    def step(self, batch):
        """Waits for the step, and returns its loss."""
        return self.descend(self.inputs[batch], self.labels[batch]).item()

    def agree(self, stop):
        """Whether to stop, which all processes of a job must do after the same run."""
        return stop


class DataParallel(Training):
    def __init__(self, rank, store):
        join_pair(rank, store)
        super().__init__()
        self.inputs += rank
        self.model = nn.parallel.DistributedDataParallel(self.model)

    def gradients(self, loss):
        self.model.zero_grad()
        loss.backward()
        return [parameter.grad for parameter in self.parameters]

    def agree(self, stop):
        votes = torch.tensor([float(stop)]).cuda()
        dist.all_reduce(votes)
        return votes.item() > 0


class Graph(Training):
    def __init__(self):
        super().__init__()
        self.x, self.y = self.inputs[0].clone(), self.labels[0].clone()
        self.graph, self.loss = capture(lambda: self.descend(self.x, self.y))

    def step(self, batch):
        self.x.copy_(self.inputs[batch])
        self.y.copy_(self.labels[batch])
        self.graph.replay()
        return self.loss.item()


class PinnedInputs(Training):
    def __init__(self):
        super().__init__()
        self.inputs = self.inputs.cpu().pin_memory()
        self.loss = torch.zeros(1).pin_memory()
        self.side = torch.cuda.Stream()

    def step(self, batch):
        current = torch.cuda.current_stream()
        with torch.cuda.stream(self.side):
            x = self.inputs[batch].cuda(non_blocking=True)
        current.wait_stream(self.side)
        x.record_stream(current)
        self.loss.copy_(self.descend(x, self.labels[batch]).view(1), non_blocking=True)
        current.synchronize()
        return self.loss.item()


class Convolutions(Training):
    def make_model(self):
        return nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, 16, 3, stride=2, padding=1),
            nn.Tanh(),
            nn.Flatten(),
            nn.Linear(16 * 8 * 8, CLASSES),
        )

    def make_inputs(self):
        return torch.randn(BATCHES, BATCH, 3, 16, 16)


class Dropout(Training):
    def make_model(self):
        return classifier(nn.Dropout(0.2))


class Tokens(Training):
    """Runs the kernels in which the offenders fail, with good indices."""

    def make_model(self):
        return nn.Sequential(
            nn.Embedding(100, 64), nn.LayerNorm(64), nn.Flatten(), nn.Linear(4 * 64, CLASSES)
        )

    def make_inputs(self):
        return torch.randint(100, (BATCHES, BATCH, 4))


class Allocations(Training):
    """Takes new memory from the broker, and gives it back, every few steps."""

    def step(self, batch):
        if batch == 0:
            torch.cuda.empty_cache()
        copies = self.inputs[batch].repeat(64, 1)
        return self.descend(copies[-BATCH:], self.labels[batch]).item()


ONE_PROCESS = [Graph, PinnedInputs, Convolutions, Dropout, Tokens, Allocations]
