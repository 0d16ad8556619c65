"""Measures the GPU memory outside tensors while eight PyTorch processes each hold one."""

import time
from concurrent.futures import ThreadPoolExecutor

from harness import gpu
from harness.brokers import SHARED
from harness.launcher import read_journal

MODULE = "cases.hold_tensor"
PROCESSES = 8
LIMIT_MIB = 580


def measure(launcher, broker):
    """Returns the MiB outside tensors, or else a problem. Any broker starts after the baseline."""
    before = gpu.settled_mib()
    release = launcher.new_file()
    journals = [launcher.new_file() for _ in range(PROCESSES)]
    call = [f"{MODULE}:hold_tensor", release]
    # All must live at once, whatever --jobs says.
    with ThreadPoolExecutor(PROCESSES) as pool:
        try:
            tasks = [pool.submit(launcher.run, "memory", broker, call, journal=j) for j in journals]
            while not all(map(read_journal, journals)) and not any(t.done() for t in tasks):
                time.sleep(0.1)
            used = gpu.settled_mib()
        finally:
            release.touch()
    runs = [task.result() for task in tasks]
    if problem := next((run.problem for run in runs if run.problem), None):
        return None, problem
    if broker and any(run.records[-1]["own_context"] for run in runs):
        return None, "a process made a context of its own"
    outside = used - before - sum(run.records[0]["tensor_mib"] for run in runs)
    return (outside, None) if outside > 0 else (None, "another program disturbed the measurement")


def run(_names, launcher, cache, report):
    problems, figures = [], []
    if launcher.ctxbroker:
        brokered, problem = measure(launcher, SHARED)
        launcher.brokers.stop()
        if problem or brokered > LIMIT_MIB:
            problems.append(f"brokered: {problem or 'over the limit'}")
        figures.append(f"brokered {brokered} (at most {LIMIT_MIB})")
    if (native := cache.get("memory", MODULE)) is None:
        native, problem = measure(launcher, None)
        if problem:
            problems.append(f"native: {problem}")
        else:
            cache.put("memory", MODULE, native)
    figures.append(f"native {native}")
    detail = f"MiB outside tensors for {PROCESSES} processes: {', '.join(figures)}"
    report.verdict("memory", "; ".join(problems), detail)
