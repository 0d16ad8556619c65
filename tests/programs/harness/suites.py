"""Runs other projects' test cases on both sides, and counts how they compare."""

import collections

from harness.catalog import SUITES
from harness.shards import NOT_RUN, run_shard

EXAMPLES_SHOWN = 5


def run_native(name, index, launcher, cache):
    suite = SUITES[name]
    key = f"{name} {index}/{suite.shards}", f"suites.{suite.module}"
    if cached := cache.get(*key):
        return cached, []
    outcomes, problems = run_shard(name, index, launcher, brokered=False)
    if not problems and NOT_RUN not in outcomes.values():
        cache.put(*key, outcomes)
    return outcomes, problems


def gather(tasks, side, problems):
    outcomes = {}
    for task in tasks:
        more_outcomes, more_problems = task.result()
        outcomes |= more_outcomes
        problems += [f"{side}: {problem}" for problem in more_problems]
    if count := list(outcomes.values()).count(NOT_RUN):
        problems.append(f"{side}: {count} cases were not run")
    return outcomes


def classify(native, brokered):
    """Names what became of a case that passed natively."""
    if brokered["status"] == "passed":
        return "passed" if brokered["digest"] == native["digest"] else "differing"
    if brokered.get("refused"):
        return "refused"
    return {"unstable": "differing", "skipped": "failed"}.get(
        brokered["status"], brokered["status"]
    )


def listing(outcomes, cases):
    return "\n".join(f"{c}: {outcomes[c]['status']} {outcomes[c].get('error', '')}" for c in cases)


def compare(name, native, brokered, report):
    """Returns the counts as text, and the problems."""
    kinds, calls, problems = collections.defaultdict(list), collections.Counter(), []
    for case, outcome in native.items():
        kinds[classify(outcome, brokered.setdefault(case, NOT_RUN))].append(case)
        calls.update(brokered[case].get("refused", []))
    for kind in "differing", "failed", "crashed", "not run", "refused":
        if cases := kinds[kind]:
            report.log(f"{name}, brokered: {kind}", listing(brokered, cases))
            problems.append(f"{kind}: {' '.join(cases[:EXAMPLES_SHOWN])}")
    counts = [f"{len(kinds['passed'])} passed brokered"]
    counts += [f"{len(kinds[kind])} {kind}" for kind in ("differing", "failed", "crashed")]
    counts.append(f"{len(kinds['refused'])} refused by name")
    by_call = "".join(f" [{call}: {count}]" for call, count in sorted(calls.items()))
    return ", ".join(counts) + by_call, problems


def judge(name, native_tasks, brokered_tasks, report):
    problems = []
    native = gather(native_tasks, "native", problems)
    passed = {case: each for case, each in native.items() if each["status"] == "passed"}
    report.log(f"{name}: not passed natively", listing(native, sorted(native.keys() - passed)))
    if len(passed) < SUITES[name].least_native_passes:
        problems.append(f"fewer than {SUITES[name].least_native_passes} passed natively")
    detail = f"{len(native)} cases, {len(passed)} passed natively"
    if brokered_tasks:
        brokered = gather(brokered_tasks, "brokered", problems)
        counts, more_problems = compare(name, passed, brokered, report)
        detail += f"; of those, {counts}"
        problems += more_problems
    report.verdict(name, "; ".join(dict.fromkeys(problems)), detail)


def run(names, launcher, cache, report):
    native, brokered = collections.defaultdict(list), collections.defaultdict(list)
    for name in names:
        for index in range(SUITES[name].shards):
            native[name].append(launcher.pool.submit(run_native, name, index, launcher, cache))
            if launcher.ctxbroker:
                brokered[name].append(launcher.pool.submit(run_shard, name, index, launcher, True))
    for name in names:
        judge(name, native[name], brokered[name], report)
