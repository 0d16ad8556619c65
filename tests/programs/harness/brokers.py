"""The brokers of one run, which live in a socket folder of their own."""

import contextlib
import fcntl
import os
import signal
import time

SHARED = "shared"


def holder(lock):
    """The pid of the broker that holds this lock. The pid in a free lock is stale.

    A private broker removes its lock and its log when it ends, which may be at any moment.
    """
    with contextlib.suppress(FileNotFoundError), lock.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return int(file.read() or 0) or None
    return None


class Brokers:
    def __init__(self, folder, report):
        folder.mkdir(mode=0o700)
        self.folder = folder
        self.report = report

    def running(self, name="*"):
        return [pid for lock in self.folder.glob(f"*.{name}.lock") if (pid := holder(lock))]

    def count_in_logs(self, name, words):
        return sum(log.read_text(errors="replace").count(words) for log in self.logs(name))

    def restarts(self, name):
        return self.count_in_logs(name, "restarting: ")

    def shared_deaths(self):
        """How often the shared broker has lost its sessions."""
        ended = self.count_in_logs(SHARED, "listens at") - len(self.running(SHARED))
        return ended + self.restarts(SHARED)

    def logs(self, name="*"):
        return sorted(self.folder.glob(f"*.{name}.log"))

    def stop(self, name="*"):
        for number in signal.SIGTERM, signal.SIGKILL:
            for pid in self.running(name):
                if number == signal.SIGKILL:
                    self.report.verdict("broker", f"pid {pid} ignored SIGTERM")
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
            deadline = time.monotonic() + 15
            while self.running(name) and time.monotonic() < deadline:
                time.sleep(0.05)
        for log in self.logs(name):
            with contextlib.suppress(FileNotFoundError):
                self.report.log(f"broker {log.name}", log.read_text(errors="replace"))
                log.unlink()
