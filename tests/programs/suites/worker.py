"""The loop of a shard. It journals a case before it starts, so that a crash can be placed."""

import faulthandler
import sys
import time
import traceback
import unittest
from pathlib import Path

CASE_SECONDS = 25


def outcome_of(function):
    try:
        return {"status": "passed"} | function()
    except unittest.SkipTest as reason:
        return {"status": "skipped", "error": str(reason)[:200]}
    except Exception as error:
        traceback.print_exc(limit=-3)
        return {"status": "failed", "error": " ".join(repr(error).split())[:300]}


def work_through(cases, finished_file, check_device):
    """`check_device` raises after a device fault, which ends this process within the case."""
    finished = set(Path(finished_file).read_text().splitlines())
    yield {"cases": list(cases)}
    for name, function in cases.items():
        if name in finished:
            continue
        yield {"started": name}
        print(f"\n#case {name}", file=sys.stderr)
        faulthandler.dump_traceback_later(CASE_SECONDS, exit=True)
        start = time.monotonic()
        outcome = outcome_of(function)
        check_device()
        yield {"ended": name, "seconds": round(time.monotonic() - start, 2)} | outcome
