"""Runs the jobs of faults/, each on a private broker. Each job checks its own results."""

import re

from harness.catalog import FAULT_FOLDER, FAULT_JOBS
from harness.job_process import JobProcess, python

FULL_SIZE_SECONDS = 240


def run_job(name, launcher):
    command = python(FAULT_FOLDER / f"{name}.py", *["--full-size"] * launcher.full_size)
    options = ["--private", *FAULT_JOBS[name].options]
    with JobProcess(launcher, name, "private", options, command) as process:
        process.finish(max(launcher.timeout, FULL_SIZE_SECONDS) if launcher.full_size else None)
        problem, _ = process.result(r"^ok (.+)")
    if said := re.search(rf"^FAILED {name}: (.*)", process.output, re.MULTILINE):
        problem = said[1]
    figures = re.findall(r"^figure: (.*)", process.output, re.MULTILINE)
    lines = process.output.splitlines() if problem else figures
    launcher.report.verdict(name, problem, f"{process.seconds:.0f} s")
    launcher.report.say("\n".join(f"     {line}" for line in lines))


def run(names, launcher, _cache, _report):
    if not launcher.ctxbroker:
        return
    for name in names:
        if FAULT_JOBS[name].timed:
            run_job(name, launcher)
            launcher.brokers.stop()
    others = [name for name in names if not FAULT_JOBS[name].timed]
    for task in [launcher.pool.submit(run_job, name, launcher) for name in others]:
        task.result()
