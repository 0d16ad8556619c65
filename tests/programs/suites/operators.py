"""A seeded sample of PyTorch's operator database.

A case is an operator, a dtype and a direction, over a few of the operator's sample inputs. It
passes if it raises nothing and gives the same bytes twice.
"""

import functools
import importlib.util
import itertools
import random
import sys
import types
import unittest
import warnings

import torch
from torch.utils._pytree import tree_leaves

from cases.digest import digest
from cases.torch_support import begin
from suites.worker import work_through

CASES_PER_OPERATOR = 4
SAMPLES_PER_CASE = 3
SAMPLES_CONSIDERED = 24
DTYPES = [
    "float32",
    "float64",
    "float16",
    "bfloat16",
    "int64",
    "int32",
    "uint8",
    "bool",
    "complex64",
]
# NVRTC compiles these anew for each dtype, which takes as long as a hundred other cases.
COMPILED_AT_RUN_TIME = ("special.", "jiterator", "polygamma")


def load_database():
    if importlib.util.find_spec("expecttest") is None:
        # The database needs it only as the base of a test class that nothing here uses.
        sys.modules["expecttest"] = types.ModuleType("expecttest")
        sys.modules["expecttest"].TestCase = unittest.TestCase
    from torch.testing._internal.common_methods_invocations import op_db

    by_name = {op.full_name: op for op in op_db}
    # empty() and its kin return whatever the memory held.
    return [op for name, op in sorted(by_name.items()) if "empty" not in name]


def is_fft(op):
    return op.name.startswith("fft.") or op.name in ("stft", "istft")


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def gradients(sample, result):
    inputs = [t for t in tensors_in([sample.input, sample.args, sample.kwargs]) if t.requires_grad]
    outputs = [t for t in tensors_in(sample.output_process_fn_grad(result)) if t.requires_grad]
    if not inputs or not outputs:
        return []
    seeds = [torch.ones_like(output) for output in outputs]
    return torch.autograd.grad(outputs, inputs, seeds, allow_unused=True)


def evaluate(op, dtype, backward):
    from torch.testing._internal.common_utils import set_rng_seed

    set_rng_seed(0)
    # The function beneath op.sample_inputs(), which searches the call stack for a unittest case.
    samples = op.sample_inputs_func(op, "cuda", dtype, backward)
    samples = list(itertools.islice(samples, SAMPLES_CONSIDERED))
    if not samples:
        raise unittest.SkipTest("no sample inputs")
    digests = []
    for sample in random.Random(op.full_name).sample(samples, min(len(samples), SAMPLES_PER_CASE)):
        result = op(sample.input, *sample.args, **sample.kwargs)
        digests.append(digest([result, gradients(sample, result) if backward else None]))
    return digest(digests)


def run_case(*case):
    first = evaluate(*case)
    return {"digest": first} if evaluate(*case) == first else {"status": "unstable"}


def cases_of(op):
    forward, backward = op.supported_dtypes("cuda"), op.supported_backward_dtypes("cuda")
    dtypes = [(name, getattr(torch, name)) for name in DTYPES]
    choices = [(name, dtype, False) for name, dtype in dtypes if dtype in forward]
    choices += [(f"{name}/backward", dtype, True) for name, dtype in dtypes if dtype in backward]
    count = 1 if op.name.startswith(COMPILED_AT_RUN_TIME) else CASES_PER_OPERATOR
    for name, *how in random.Random(op.full_name).sample(choices, min(len(choices), count)):
        yield f"{op.full_name}/{name}", functools.partial(run_case, op, *how)


def shard(fft, index, count, finished_file):
    operators = [op for op in load_database() if is_fft(op) == fft][int(index) :: int(count)]
    begin()
    warnings.simplefilter("ignore")
    cases = dict(case for op in operators for case in cases_of(op))
    torch.cuda.synchronize()
    return work_through(cases, finished_file, torch.cuda.synchronize)


op_db = functools.partial(shard, False)
op_db_fft = functools.partial(shard, True)
