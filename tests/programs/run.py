#!/usr/bin/env python3
"""Runs CUDA programs natively and under `ctxbroker run`, and compares their results exactly.

Multi-GPU jobs run on virtual devices, and check their own results.
Exits with 0 if all agree, 1 if not, 2 after a bad command line, and 77 with no GPU or no PyTorch.
"""

import argparse
import importlib.util
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from harness import faults, gpu, jobs, memory, programs, suites
from harness.catalog import ENDINGS, FAULT_JOBS, JOBS, MANY_RANKS, PROGRAMS, SUITES
from harness.launcher import Launcher
from harness.native_cache import NativeCache
from harness.report import Report

SKIPPED = 77
GROUPS = {
    "programs": list(PROGRAMS),
    "memory": ["memory"],
    "suites": list(SUITES),
    "jobs": [*JOBS, MANY_RANKS, *ENDINGS],
    "faults": list(FAULT_JOBS),
}
PHASES = {"programs": programs, "memory": memory, "suites": suites, "jobs": jobs, "faults": faults}


def parse_arguments():
    known = [*GROUPS, *PROGRAMS, *SUITES, *GROUPS["jobs"], *FAULT_JOBS]
    parser = argparse.ArgumentParser(description=__doc__, epilog="names: " + " ".join(known))
    add = parser.add_argument
    build = Path(__file__).resolve().parents[2] / "build"
    add("--build", type=Path, default=build, metavar="DIR", help="the folder with bin/ctxbroker")
    add("--jobs", type=int, default=os.cpu_count(), metavar="N", help="processes at a time")
    add("--logs", type=Path, metavar="DIR", help="where programs.log goes (default: the build)")
    add("--native-cache", type=Path, metavar="FILE", help="keeps native results between runs")
    add("--timeout", type=float, default=90, metavar="SECONDS", help="for a program, shard or job")
    add("--native-only", action="store_true", help="run the native half alone, to fill the cache")
    add("--full-size", action="store_true", help="more faults, and missed times fail those jobs")
    add("names", nargs="*", metavar="NAME", help="default: " + " ".join(GROUPS))
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"there is no {', '.join(sorted(unknown))}; --help lists the names")
    if arguments.jobs < 1 or not arguments.timeout > 0:
        parser.error("--jobs and --timeout must be positive")
    chosen = arguments.names or GROUPS
    arguments.names = {name for each in chosen for name in GROUPS.get(each, [each])}
    return parser, arguments


def main():
    parser, arguments = parse_arguments()
    model = gpu.model()
    if model is None or importlib.util.find_spec("torch") is None:
        print("skipped: " + (f"{sys.executable} has no PyTorch" if model else "there is no GPU"))
        return SKIPPED
    ctxbroker = None if arguments.native_only else arguments.build.resolve() / "bin/ctxbroker"
    if ctxbroker and not os.access(ctxbroker, os.X_OK):
        parser.error(f"cannot run {ctxbroker}; build it, or give --build")

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    report = Report((arguments.logs or arguments.build) / "programs.log")
    cache = NativeCache(arguments.native_cache, model)
    report.say(model)
    with (
        tempfile.TemporaryDirectory(prefix="ctxbroker-programs-") as scratch,
        Launcher(ctxbroker, Path(scratch), arguments, report) as launcher,
    ):
        for group, phase in PHASES.items():
            if names := [name for name in GROUPS[group] if name in arguments.names]:
                start = time.monotonic()
                phase.run(names, launcher, cache, report)
                launcher.brokers.stop()
                report.say(f"-- {group} took {time.monotonic() - start:.0f} s")
    return report.conclude()


if __name__ == "__main__":
    sys.exit(main())
