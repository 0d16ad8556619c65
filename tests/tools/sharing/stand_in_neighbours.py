"""Replaces the jobs of `ctxbroker-bench neighbours`. The server's steps follow a schedule."""

import os
import time
from pathlib import Path

import stand_in_jobs

from messages import Outcome


class Job:
    def __init__(self, name):
        self.name = name

    def run(self, until):
        start = time.monotonic()
        while not self.stop.exists():
            time.sleep(0.01)
        step = 0.004 if self.name == "server" else 0.5
        count = int((time.monotonic() - start) / step) + 2000
        return Outcome(0, step_ends=[start + step * (i - 1000) for i in range(count)])


def version():
    return "none"


def prepare(name):
    return Job(name)


def warm_up(job, order):
    stand_in_jobs.note_mps_client()
    job.stop = Path(order.meeting_file)
    if os.environ.get("STAND_IN_FAILS") == job.name:
        raise RuntimeError("no luck")
