"""Whether this process has a CUDA context of its own."""

import os
from pathlib import Path


def has_own_context():
    """A context maps this device. cuInit alone only opens it."""
    return "/dev/nvidia-uvm" in Path("/proc/self/maps").read_text()


def check_worker_context():
    """For a program's own workers, which the harness does not see."""
    if os.environ["PROGRAMS_SIDE"] == "brokered":
        assert not has_own_context(), "a worker made a context of its own"
