"""Forked processes, each with a pipe to the job and files for its stdout and stderr.

The job imports PyTorch once and never starts CUDA, so a child starts in a fraction of a second.
"""

import contextlib
import ctypes
import faulthandler
import multiprocessing
import os
import re
import signal
import sys
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

START_SECONDS = 60  # For a first answer, which may need a compiler.
ANSWER_SECONDS = 20
PR_SET_PDEATHSIG = 1
ASSERT_ERROR = "device-side assert triggered"
ASSERT_LINE = re.compile(
    r"^.+:\d+: .*block: \[\d+,\d+,\d+\], thread: \[\d+,\d+,\d+\] Assertion `.*` failed", re.M
)

fork = multiprocessing.get_context("fork")
libc = ctypes.CDLL(None)


class Failure(Exception):
    """The product did something wrong."""


def require(condition, problem):
    if not condition:
        raise Failure(problem)


class Child:
    """Runs `body(pipe, *arguments)`. An exception goes to its stderr, and makes it exit with 1."""

    def __init__(self, folder, name, body, *arguments):
        self.name = name
        self.folder = folder
        self.pipe, far_end = fork.Pipe()
        self.process = fork.Process(target=self.main, args=(body, far_end, *arguments))
        self.process.start()
        self.pid = self.process.pid
        far_end.close()

    def main(self, body, *arguments):
        libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for number in 1, 2:
            with (self.folder / f"{os.getpid()}.{number}").open("w") as file:
                os.dup2(file.fileno(), number)
        faulthandler.register(signal.SIGUSR1)
        try:
            body(*arguments)
        except BaseException:
            traceback.print_exc()
            sys.stderr.flush()
            os._exit(1)  # PyTorch's destructors would abort after a device fault.

    def __str__(self):
        return f"{self.name} (pid {self.pid})"

    def output(self, number):
        file = self.folder / f"{self.pid}.{number}"
        return file.read_text(errors="replace") if file.exists() else ""

    def stdout(self):
        return self.output(1)

    def stderr(self):
        return self.output(2)

    def require_alive(self):
        require(self.process.is_alive(), f"{self} ended with {self.process.exitcode}")

    def send(self, message):
        with contextlib.suppress(ConnectionError):  # The next receive says what has happened.
            self.pipe.send(message)

    def receive_or_end(self, seconds=ANSWER_SECONDS):
        """Its next message, or None if it has ended without one."""
        require(wait([self.pipe, self.process.sentinel], seconds), f"{self} hung for {seconds} s")
        with contextlib.suppress(EOFError, ConnectionError):
            if self.pipe.poll():
                return self.pipe.recv()
        self.join()
        return None

    def receive(self, seconds=ANSWER_SECONDS):
        message = self.receive_or_end(seconds)
        require(message is not None, f"{self} ended with {self.process.exitcode}")
        return message

    def ask(self, message):
        self.send(message)
        return self.receive()

    def join(self):
        self.process.join(ANSWER_SECONDS)
        require(not self.process.is_alive(), f"{self} did not end in {ANSWER_SECONDS} s")

    def print_stack(self):
        """To its stderr."""
        if self.process.is_alive():
            os.kill(self.pid, signal.SIGUSR1)

    def kill(self):
        self.process.kill()
        self.process.join(ANSWER_SECONDS)
        self.pipe.close()
        for counter in Path("/dev/shm").glob(f"torch_{self.pid}_*"):  # Of a tensor that it shared.
            counter.unlink(missing_ok=True)


def await_start(children):
    """Each child's first message says that it is ready."""
    deadline = time.monotonic() + START_SECONDS
    starting = list(children)
    while starting:
        # Whichever is first, since a rank whose peer has failed would wait for ever.
        ready = wait([child.pipe for child in starting], max(0, deadline - time.monotonic()))
        require(ready, f"{starting[0]} did not start in {START_SECONDS} s")
        for child in [child for child in starting if child.pipe in ready]:
            child.receive()
            starting.remove(child)


def ask_all(children, message):
    for child in children:
        child.send(message)
    return [child.receive() for child in children]
