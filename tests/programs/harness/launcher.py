"""Runs child.py, natively or on a broker."""

import contextlib
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from harness import gpu
from harness.brokers import SHARED, Brokers

CHILD = Path(__file__).resolve().parents[1] / "child.py"
GRACE_SECONDS = 5  # For the child to print its own tracebacks before it is killed.

ENVIRONMENT = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "HF_HUB_OFFLINE": "1",
    "JAX_PLATFORMS": "cuda",
    "MKL_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONFAULTHANDLER": "1",
    "PYTHONHASHSEED": "0",
    "PYTHONUNBUFFERED": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    # Autotuning picks kernels by their timing, and so changes results from run to run.
    "XLA_FLAGS": "--xla_gpu_autotune_level=0 --xla_gpu_deterministic_ops=true",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}
# Each side has its own, so that the brokered side cannot pass on what the native side compiled.
CACHES = [
    "CUPY_CACHE_DIR",
    "PYTORCH_KERNEL_CACHE_PATH",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
]


@dataclass
class Run:
    records: list
    output: str
    seconds: float
    problem: str | None
    lost_broker: bool


def read_journal(path):
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def explain(status, output):
    if status == 0:
        return None
    if status is None or re.search(r"^Timeout \(", output, re.MULTILINE):
        return "timed out"
    if status < 0:
        return signal.strsignal(-status)
    errors = re.findall(r"^[\w.]*(?:Error|Exception)\b.*", output, re.MULTILINE)
    last = errors or output.strip().splitlines() or [""]
    return f"exit {status}: {last[-1][:200]}"


class Launcher:
    """Without a path to ctxbroker, it has a native side only."""

    def __init__(self, ctxbroker, scratch, arguments, report):
        self.ctxbroker = ctxbroker
        self.scratch = scratch
        self.timeout = arguments.timeout
        self.full_size = arguments.full_size
        self.report = report
        self.brokers = Brokers(scratch / "sockets", report)
        self.pool = ThreadPoolExecutor(arguments.jobs)
        self.numbers = itertools.count()
        self.lock = threading.Lock()
        self.children = set()
        self.closed = False

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.lock:
            self.closed = True
        for child in list(self.children):
            self.end(child)
        self.pool.shutdown(cancel_futures=True)
        self.brokers.stop()

    def new_file(self):
        return self.scratch / f"file-{next(self.numbers)}"

    @contextlib.contextmanager
    def fresh_broker(self):
        name = f"fresh-{next(self.numbers)}"
        yield name
        self.brokers.stop(name)

    def run(self, title, broker, call, environment=None, timeout=None, journal=None):
        """`broker` is a broker's name, or None to run natively. `call` is child.py's tail."""
        timeout = timeout or self.timeout
        journal, output = journal or self.new_file(), self.new_file()
        command = [sys.executable, CHILD, journal, timeout, *call]
        if broker:
            command = [self.ctxbroker, "run", "--", *command]
        deaths, start = self.brokers.shared_deaths(), time.monotonic()
        child = self.start(command, self.environment(broker) | (environment or {}), output)
        try:
            status = child.wait(timeout + GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            status = None
        self.end(child)
        seconds = time.monotonic() - start
        text = output.read_text(errors="replace")
        problem = explain(status, text)
        lost_broker = broker == SHARED and self.brokers.shared_deaths() > deaths
        side = f"on broker {broker}" if broker else "natively"
        self.report.log(f"{title} {side}, {seconds:.1f} s: {problem or 'exit 0'}", text)
        return Run(read_journal(journal), text, seconds, problem, lost_broker)

    def environment(self, broker):
        values = {k: v for k, v in os.environ.items() if k != "CTXBROKER_BACKEND"} | ENVIRONMENT
        values["CUDA_VISIBLE_DEVICES"] = gpu.chosen()
        values["PROGRAMS_SIDE"] = side = "brokered" if broker else "native"
        for cache in CACHES:
            values[cache] = str(self.scratch / side / cache)
            os.makedirs(values[cache], exist_ok=True)
        if broker:
            values["CTXBROKER_DIR"] = str(self.brokers.folder)
            values["CTXBROKER_NAME"] = broker
            values["CTXBROKER_DEBUG"] = "1"
            values["CTXBROKER_IDLE_EXIT"] = "600"
        return values

    def start(self, command, environment, output):
        with self.lock, output.open("w") as file:
            if self.closed:
                raise InterruptedError
            child = subprocess.Popen(
                list(map(str, command)),
                env=environment,
                cwd=self.scratch,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            self.children.add(child)
        return child

    def end(self, child):
        """Also ends the workers that the child left behind."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
        self.children.discard(child)
