"""Runs one shard of a suite to its end, with a new process after each crash."""

import contextlib
import re
import time

from harness.brokers import SHARED
from harness.catalog import SUITES
from harness.report import refusals_in

NOT_RUN = {"status": "not run"}


def name_refusals(run, outcomes):
    """A refusal is announced once in a process; later cases show only the debug line."""
    refused = refusals_in(run.output)
    pieces = re.split(r"^#case (.*)\n", run.output, flags=re.MULTILINE)
    for case, output in zip(pieces[1::2], pieces[2::2], strict=True):
        if outcomes.get(case, {}).get("status") == "failed":
            named = [call for call in refused if re.search(rf"{re.escape(call)}(?!\w)", output)]
            outcomes[case]["refused"] = sorted(named)


def run_shard(name, index, launcher, brokered):
    """Returns each case's outcome, and the problems that belong to no case."""
    suite, cases, outcomes, problems = SUITES[name], None, {}, []
    deadline = time.monotonic() + launcher.timeout
    alone = False
    while (left := deadline - time.monotonic()) > 1:
        finished = launcher.new_file()
        finished.write_text("\n".join(outcomes))
        call = [f"suites.{suite.module}:{name}", index, suite.shards, finished]
        shared = contextlib.nullcontext(SHARED if brokered else None)
        with launcher.fresh_broker() if alone else shared as broker:
            run = launcher.run(f"{name} shard {index}", broker, call, timeout=left)

        current = None
        for record in run.records:
            cases = record.get("cases", cases)
            current = record.get("started", current)
            if "ended" in record:
                outcomes[record["ended"]], current = record, None
            if brokered and record.get("own_context"):
                problems.append("a process made a context of its own")
        name_refusals(run, outcomes)
        if not run.problem:
            break
        if run.lost_broker:
            # The fault may be a neighbour's, so the interrupted case gets another try.
            alone = True
            launcher.report.say(f"     {name} shard {index} lost the shared broker in {current}")
        elif current is None:
            problems.append(f"shard {index}, outside any case: {run.problem}")
            break
        elif time.monotonic() < deadline:
            outcomes[current] = {"status": "crashed", "error": run.problem}
    if cases is None and not problems:
        problems.append(f"shard {index} never listed its cases")
    return {case: outcomes.get(case, NOT_RUN) for case in cases or []}, problems
