"""Seven busy jobs keep their bits through `ctxbroker restart`.

Run it with: ctxbroker run --private --devices 2 -- python3 restarts.py
"""

import time

import fault_job
from busy_jobs import BusyJobs, longest_step
from children import require


def run(job):
    count = 20 if job.full_size else 3
    busy = BusyJobs(job)
    periods, workers = [], {job.broker.status()["worker_pid"]}
    for number in range(count):
        since = time.monotonic()
        result, _ = job.broker.report("restart")
        require(result["restarted"], f"restart {number} was refused: {result['error']}")
        restored, lost = result["sessions_restored"], result["sessions_lost"]
        require((restored, lost) == (len(busy.children), 0), f"{restored} restored, {lost} lost")
        busy.await_steps(5 + number)  # So the next restart meets each job at another step.
        periods.append((since, time.monotonic()))
        status = job.broker.require_restorable(busy.children)
        workers.add(status["worker_pid"])
    steps = busy.finish()
    job.time_figure("longest step in a restart", [longest_step(steps, *each) for each in periods])
    require(status["restarts"] == count, f"{count} restarts counted as {status['restarts']}")
    require(len(workers) == count + 1, "a restart kept the worker")
    require(status["last_fault"] is None, f"there was a fault: {status['last_fault']}")


if __name__ == "__main__":
    fault_job.main("restarts", __doc__, run)
