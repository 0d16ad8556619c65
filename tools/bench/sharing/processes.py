"""Finding, measuring and ending the processes that the harness has started."""

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Collection, Iterable
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36


def adopt_daemons() -> None:
    """Keeps a server among our descendants when it goes to the background."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def stat(pid: int) -> list[bytes]:
    """The fields after the name, or none once the process has gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return []


def command_line(pid: int) -> bytes:
    try:
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return b""


def descendants(root: int, without: Collection[int] = ()) -> list[int]:
    """Leaves out those of `without`, and all below them."""
    children: dict[int, list[int]] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        if pid not in without and (fields := stat(pid)):
            children.setdefault(int(fields[1]), []).append(pid)
    found = list(children.get(root, []))
    for pid in found:
        found.extend(children.get(pid, []))
    return found


def cpu_seconds(pids: Iterable[int]) -> float:
    """User and system time, of all threads."""
    ticks = sum(int(field) for pid in pids for field in stat(pid)[11:13])
    return ticks / os.sysconf("SC_CLK_TCK")


def resident_bytes(pids: Iterable[int]) -> int:
    return sum(int(field) for pid in pids for field in stat(pid)[21:22]) * os.sysconf("SC_PAGESIZE")


def hold_to(cores: list[int], pids: Iterable[int]) -> None:
    for pid in pids:
        for thread in Path(f"/proc/{pid}/task").glob("*"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), cores)


def send(number: int, pids: Iterable[int]) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def wait_for(pids: Iterable[int], seconds: float) -> list[int]:
    """Returns those that are left. A zombie counts, as its threads may still hold the GPU."""
    deadline = time.monotonic() + seconds
    left = list(pids)
    while True:
        for pid in left:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
        left = [pid for pid in left if stat(pid)]
        if not left or time.monotonic() >= deadline:
            return left
        time.sleep(0.01)


def end(pids: Iterable[int], grace_seconds: float) -> None:
    """Kills those that do not go by themselves."""
    left = wait_for(pids, grace_seconds)
    send(signal.SIGKILL, left)
    wait_for(left, 5)
