"""`ctxbroker-bench sharing`, which passes its options as one JSON argument."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import cases
import modes
import processes
import tables
import targets
import trial
from gpu_meter import GpuMeter
from messages import BenchError, Json
from workers import ForkServer

MODES = {
    cases.OWN: modes.OwnContexts,
    cases.MPS: modes.Mps,
    cases.MPS_LIMITED: modes.LimitedMps,
    cases.BROKER: modes.Broker,
}
LOG_LINES_AFTER_FAILURE = 30


@dataclass(frozen=True)
class Options:
    version: str
    programs: str
    gpu: str | None
    no_gpu: str | None  # Why there is none.
    cases: list[str]
    modes: str | None
    seconds: float
    repeats: int
    timeout: float
    output: str | None
    json: bool
    verbose: bool
    stand_in: str | None  # For tests: a module to use in place of torch_jobs, with no GPU.


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def base_environment(folder: Path, gpu: str | None, meter: GpuMeter | None) -> dict[str, str]:
    # An empty folder keeps CUDA from an MPS that someone else runs.
    (folder / "no-mps").mkdir()
    environment = {**os.environ, "CUDA_MPS_PIPE_DIRECTORY": str(folder / "no-mps")}
    if gpu and meter and not meter.is_only_gpu:
        environment["CUDA_VISIBLE_DEVICES"] = gpu
    return environment


class Run:
    def __init__(self, options: Options, cleanup: contextlib.ExitStack) -> None:
        self.options = options
        self.plan = cases.plan(options.cases, options.modes)
        if options.no_gpu:
            raise BenchError(options.no_gpu)
        self.meter = GpuMeter(options.gpu) if options.gpu else None
        self.report: Json = {
            "benchmark": "sharing",
            "version": options.version,
            "backend": "cuda" if self.meter else "host",
            "device": self.meter.name if self.meter else "none",
            "driver": self.meter.driver if self.meter else None,
            "pytorch": None,
            "cores": len(os.sched_getaffinity(0)),
            "seconds": options.seconds,
            "repeats": options.repeats,
            "results": [],
            "targets": [],
            "checksums_agree": {},
        }
        if options.output:
            Path(options.output).open("a").close()  # A bad path fails before the work does.

        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ctxbroker-")))
        log = cleanup.enter_context((folder / "log").open("ab", buffering=0))
        self.unread_log = cleanup.enter_context((folder / "log").open(errors="replace"))
        environment = base_environment(folder, options.gpu, self.meter)
        site = modes.Site(Path(options.programs), folder, log, options.gpu, environment)
        self.modes = {name: MODES[name](site) for _, name in self.plan}
        self.forks: dict[str, ForkServer] = {}
        self.unavailable: dict[str, str] = {}
        self.start_fork_servers(cleanup)

    def start_fork_servers(self, cleanup: contextlib.ExitStack) -> None:
        """They import side by side, and all finish before anything is timed."""
        module = self.options.stand_in or "torch_jobs"
        jobs = sorted({group.job for case, _ in self.plan for group in case.groups})
        for family, mode in {mode.family: mode for mode in self.modes.values()}.items():
            try:
                self.forks[family] = ForkServer(module, jobs, mode.environment(), mode.site.log)
                cleanup.callback(self.forks[family].close)
            except (BenchError, OSError) as error:
                self.unavailable[family] = str(error)
        for family, server in self.forks.items():
            try:
                self.report["pytorch"] = server.wait_for_imports()
            except BenchError as error:
                self.unavailable[family] = str(error)
        if self.report["pytorch"] is None:
            raise BenchError(list(self.unavailable.values())[-1])

    def measure(self, case: cases.Case, name: str) -> Json:
        mode = self.modes[name]
        result = trial.blank_result(case, name)
        if mode.family in self.unavailable:
            return result | {"error": self.unavailable[mode.family]}
        timing = trial.Timing(self.options.seconds, self.options.repeats, self.options.timeout)
        try:
            result |= trial.measure(case, mode, self.forks[mode.family], self.meter, timing)
        except (BenchError, OSError, subprocess.SubprocessError) as error:
            result["error"] = str(error)
        if not all(size["correct"] for size in result["all_reduces"]):
            result["error"] = "an all-reduce gave a wrong result"
        return result

    def record(self, result: Json) -> None:
        logged = self.unread_log.read().splitlines()
        if self.options.verbose or result["error"]:
            for line in logged if self.options.verbose else logged[-LOG_LINES_AFTER_FAILURE:]:
                say(f"  | {line}")
        say(tables.result_line(result))
        results = self.report["results"]
        results.append(result)
        self.report["targets"] = targets.judge(results)
        self.report["checksums_agree"] = targets.checksums_agree(results)
        if self.options.output:
            Path(self.options.output).write_text(json.dumps(self.report, indent=1) + "\n")


def run(options: Options) -> None:
    processes.adopt_daemons()
    with contextlib.ExitStack() as cleanup:
        this = Run(options, cleanup)
        for case, mode in this.plan:
            this.record(this.measure(case, mode))
    print(json.dumps(this.report) if options.json else tables.whole(this.report), flush=True)
    if failed := sum(result["error"] is not None for result in this.report["results"]):
        raise BenchError(f"{failed} of {len(this.plan)} runs gave no result")


class Interrupted(BaseException):
    """Its argument is the signal."""


STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


def interrupt(number: int, _: object) -> None:
    for each in STOP_SIGNALS:
        signal.signal(each, lambda *_: None)  # So that the clean-up runs to its end.
    raise Interrupted(number)


def main() -> int:
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)
    try:
        run(Options(**json.loads(sys.argv[1])))
    except (cases.UsageError, BenchError, OSError) as error:
        say(f"ctxbroker-bench: {error}")
        return 2 if isinstance(error, cases.UsageError) else 1
    except Interrupted as interrupted:
        signal.signal(interrupted.args[0], signal.SIG_DFL)
        signal.raise_signal(interrupted.args[0])
    return 0


if __name__ == "__main__":
    sys.exit(main())
