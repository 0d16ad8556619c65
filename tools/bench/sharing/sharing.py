"""`ctxbroker-bench sharing`."""

import contextlib
import subprocess
import sys

import cases
import tables
import targets
import trial
from harness import Harness, Options, main, say
from messages import BenchError, Json


def measure(harness: Harness, case: cases.Case, name: str) -> Json:
    mode, options = harness.modes[name], harness.options
    result = trial.blank_result(case, name)
    if mode.family in harness.unavailable:
        return result | {"error": harness.unavailable[mode.family]}
    timing = trial.Timing(options.seconds, options.repeats, options.timeout)
    try:
        result |= trial.measure(case, mode, harness.forks[mode.family], harness.meter, timing)
    except (BenchError, OSError, subprocess.SubprocessError) as error:
        result["error"] = str(error)
    if not all(size["correct"] for size in result["all_reduces"]):
        result["error"] = "an all-reduce gave a wrong result"
    return result


def run(options: Options, cleanup: contextlib.ExitStack) -> None:
    plan = cases.plan(options.cases, options.modes)
    harness = Harness("sharing", options, [name for _, name in plan], cleanup)
    results: list[Json] = []
    harness.report |= {"seconds": options.seconds, "repeats": options.repeats, "results": results}
    jobs = sorted({group.job for case, _ in plan for group in case.groups})
    harness.start_fork_servers("torch_jobs", jobs)
    for case, name in plan:
        results.append(measure(harness, case, name))
        harness.show_log(failed=bool(results[-1]["error"]))
        say(tables.result_line(results[-1]))
        harness.report["targets"] = targets.judge(results)
        harness.report["checksums_agree"] = targets.checksums_agree(results)
        harness.save_report()
    harness.conclude(tables.whole)


if __name__ == "__main__":
    sys.exit(main(run))
