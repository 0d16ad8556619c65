"""The GPU that the programs use, as nvidia-smi sees it."""

import functools
import os
import subprocess
import time


def chosen():
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]


@functools.cache
def is_only_one():
    """Whether CUDA_VISIBLE_DEVICES can stay unset, as it is for most users."""
    return len(subprocess.check_output(["nvidia-smi", "--list-gpus"]).splitlines()) == 1


def query(fields):
    command = ["nvidia-smi", f"--id={chosen()}", f"--query-gpu={fields}"]
    return subprocess.check_output([*command, "--format=csv,noheader,nounits"], text=True).strip()


def model():
    """Its name and driver version, or None if there is no GPU."""
    try:
        return query("name,driver_version") if chosen() else None
    except (OSError, subprocess.CalledProcessError):
        return None


def settled_mib():
    """The memory in use, once it stops changing: a context outlives its process for a moment."""
    previous = None
    for _ in range(20):
        if (used := int(query("memory.used"))) == previous:
            break
        previous = used
        time.sleep(0.4)
    return used
