"""What each job of this folder does at its start and at its end."""

import argparse
import contextlib
import gc
import os
import resource
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

from children import Child, Failure
from private_broker import PrivateBroker

ENVIRONMENT = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # For results that repeat.
    "NCCL_SOCKET_IFNAME": "lo",
    # A rank whose watchdog sees a peer leave sleeps for four times this, by default a minute.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100",
}


def print_end(title, text, lines):
    if text.strip():
        print(f"---- {title}", *(line[:300] for line in text.splitlines()[-lines:]), sep="\n")


class FaultJob:
    def __init__(self, folder, full_size):
        self.folder = folder
        self.full_size = full_size
        self.broker = PrivateBroker()
        self.children = []
        self.missed = []

    def start(self, name, body, *arguments):
        self.children.append(Child(self.folder, name, body, *arguments))
        return self.children[-1]

    def dismiss(self, child):
        """Ends a child that has passed, and leaves it out of a failure's report."""
        child.kill()
        self.children.remove(child)

    def new_store(self):
        """An init_method for the ranks of one process group."""
        return f"file://{tempfile.mkdtemp(dir=self.folder)}/store"

    def figure(self, text):
        print(f"figure: {text}", flush=True)

    def time_figure(self, what, seconds, target=None):
        """Of the longest of `seconds`. Only at full size does a missed target fail the job."""
        if not seconds:
            self.figure(f"{what}: never happened")
            return
        longest, median = max(seconds), sorted(seconds)[len(seconds) // 2]
        text = f"{what}: at most {longest * 1000:.0f} ms"
        text += f", median {median * 1000:.0f} ms, of {len(seconds)}"
        if target:
            text += f"; target {target * 1000:.0f} ms"
            if late := sum(each > target for each in seconds):
                text += f", MISSED by {late}"
                self.missed += [what] if self.full_size else []
        self.figure(text)

    def explain_failure(self, problem):
        suspects = [c for c in self.children if str(c) in problem or not c.process.is_alive()]
        for child in suspects:
            child.print_stack()
        time.sleep(0.3)
        # The suspects come last, where a reader of the output's end finds them.
        for child in sorted(self.children, key=suspects.__contains__):
            print_end(f"stderr of {child}", child.stderr(), 40 if child in suspects else 12)
        print_end("the broker's log", self.broker.log(), 40)
        for command in "ps", "status":
            with contextlib.suppress(Failure):
                print_end(f"ctxbroker {command}", self.broker.output(command), 30)


def main(name, description, run):
    """Calls `run(job)`, prints the verdict and exits."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--full-size", action="store_true", help="more faults; times count too")
    arguments = parser.parse_args()
    os.environ.update(ENVIRONMENT)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    gc.freeze()  # Or a child's first full collection would be its longest step.
    with tempfile.TemporaryDirectory(prefix="ctxbroker-faults-") as folder:
        job = FaultJob(Path(folder), arguments.full_size)
        problem = None
        try:
            run(job)
        except Exception as error:
            problem = str(error) or repr(error)
            job.explain_failure(problem)
            if not isinstance(error, Failure):
                traceback.print_exc(file=sys.stdout)
        finally:
            for child in job.children:
                child.process.kill()
            for child in job.children:
                child.kill()
    if not problem and job.missed:
        problem = "missed the target for " + ", and for ".join(job.missed)
    print(f"FAILED {name}: {problem}" if problem else f"ok {name}", flush=True)
    sys.exit(1 if problem else 0)
