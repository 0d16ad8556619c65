"""Ends a job in the middle of training. It must go quickly, and leave nothing in its broker."""

import contextlib
import os
import re
import signal
import time

from harness import gpu
from harness.catalog import JOB_FOLDER
from harness.job_process import JobProcess, python, torchrun, wait_until

RANKS = 4
LIMIT_SECONDS = 10
PATIENCE_SECONDS = 40  # torchrun itself kills its ranks after 30.
# Each rank of endless.py holds 512 MiB.
SLACK_MIB = 16


def sessions(launcher, broker, event):
    text = "".join(log.read_text(errors="replace") for log in launcher.brokers.logs(broker))
    return set(re.findall(rf"session (\d+) of pid .* {event}$", text, re.MULTILINE))


def open_sessions(launcher, broker):
    return sessions(launcher, broker, "began") - sessions(launcher, broker, "ended")


def end_job(name, launcher):
    """Runs on a broker that has the test's name. Returns the problems, and a detail."""
    folder, broker_pids = launcher.new_file(), launcher.brokers.running(name)
    folder.mkdir()
    command = torchrun(RANKS, JOB_FOLDER / "endless.py", folder)
    with JobProcess(launcher, name, name, ["--devices", RANKS], command) as job:
        if not job.reaches(lambda: len(list(folder.glob("training-*"))) == RANKS):
            return [f"it never trained: {job.result('^ok .*')[0]}"], ""
        during = len(open_sessions(launcher, name))
        start = time.monotonic()
        if name == "rank_raises":
            (folder / "raise").touch()
            cause = "rank 1 gives up"
        else:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.child.pid, signal.SIGINT)
            cause = "SignalException"
        job.finish(PATIENCE_SECONDS)
    seconds = job.began + job.seconds - start
    wait_until(lambda: not open_sessions(launcher, name), LIMIT_SECONDS)
    left = len(open_sessions(launcher, name))
    faults = {
        f"it took over {LIMIT_SECONDS} s": seconds > LIMIT_SECONDS,
        "torchrun exited with 0": job.status == 0,
        f"the output lacks '{cause}'": cause not in job.output,
        "processes outlived torchrun": job.survivors,
        "the broker's log lacks sessions": during < RANKS,
        "sessions are left": left,
        "the broker did not survive": launcher.brokers.running(name) != broker_pids
        or launcher.brokers.restarts(name) > 0,
    }
    detail = f"torchrun ended in {seconds:.1f} s; {left} of {during} sessions left"
    return [text for text, found in faults.items() if found], detail


def run(names, launcher, report):
    for name in names:
        with JobProcess(launcher, "starting the broker", name, [], python("-c", "")) as starter:
            starter.finish()
    fresh = gpu.settled_mib()
    # A context keeps what it grows by for a job's kernels, such as their stacks. So the same job
    # runs once first, and what counts is that a later one leaves nothing more.
    for task in [launcher.pool.submit(end_job, name, launcher) for name in names]:
        task.result()
    time.sleep(2)  # A broker unloads code once the GPU is idle.
    before = gpu.settled_mib()
    tasks = [launcher.pool.submit(end_job, name, launcher) for name in names]
    outcomes = [task.result() for task in tasks]
    limit = before + SLACK_MIB * len(names)
    back = wait_until(lambda: int(gpu.query("memory.used")) <= limit, LIMIT_SECONDS)
    memory = f"GPU memory {fresh} MiB at first, {before} before, {gpu.settled_mib()} after"
    if len(names) > 1:
        memory += f" ({len(names)} brokers)"
    for name, (problems, detail) in zip(names, outcomes, strict=True):
        problems += [] if back else ["the memory did not come back"]
        report.verdict(name, "; ".join(problems), "; ".join(filter(None, [detail, memory])))
