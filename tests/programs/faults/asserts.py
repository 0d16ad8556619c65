"""Seven busy jobs keep their bits, and hardly pause, while other clients fail device asserts.

Run it with: ctxbroker run --private --devices 2 -- python3 asserts.py
"""

import collections
import itertools
import re
import time
from dataclasses import dataclass

import bugs
import fault_job
import torch
import torch.nn.functional as F
from busy_jobs import BusyJobs, longest_step
from children import ASSERT_ERROR, ASSERT_LINE, await_start, require
from torch import nn
from torch_setup import join_pair

SURVIVED_TARGET, REPLACED_TARGET = 0.05, 2
# The bugs of one entry go off at the same moment. The context must survive them all.
ORDINARY = [
    [bugs.bad_labels],
    [bugs.million_bad_indices],
    [bugs.bad_labels, bugs.million_bad_indices],
    [bugs.bad_token],
    [bugs.bad_labels, bugs.bad_labels],
    [bugs.million_bad_indices, bugs.million_bad_indices],
]


def offend(pipe, bug):
    """Runs the bug with good input, and with bad input at the time that the job sends."""
    torch.set_num_threads(1)
    for _ in range(3):
        bug(False)
        torch.cuda.synchronize()
    pipe.send("ready")
    moment = pipe.recv()
    while time.monotonic() < moment:
        pass
    try:
        bug(True)
    finally:
        torch.cuda.synchronize()  # A library may have reported the error in its own words.
    pipe.send("a result")


def offend_as_rank(pipe, rank, store):
    """Only rank 1 gets bad labels. Rank 0 then waits for the all-reduce of the gradients."""
    join_pair(rank, store)
    model = nn.parallel.DistributedDataParallel(nn.Linear(32, bugs.ROWS).cuda())

    def step(bad):
        bugs.delay(bad)
        labels = bugs.indices(bugs.ROWS if bad and rank == 1 else 5)
        F.cross_entropy(model(bugs.ones(64, 32)), labels).backward()
        total = model.module.weight.grad.sum().item()
        if bad:
            pipe.send(f"a result: {total}")

    offend(pipe, step)


@dataclass
class Incident:
    name: str
    offenders: list  # Of a child, and whether its assert is the one in the loss.
    peers: list
    may_replace: bool = False
    since: float = 0
    until: float = 0
    replaced: bool = False

    def children(self):
        return [child for child, _ in self.offenders] + self.peers


def prepare_bugs(job, chosen, may_replace=False):
    offenders = [(job.start(bug.__name__, offend, bug), bug is bugs.bad_labels) for bug in chosen]
    return Incident(" with ".join(bug.__name__ for bug in chosen), offenders, [], may_replace)


def prepare_ranks(job):
    store = job.new_store()
    peer = job.start("the bad rank's peer", offend_as_rank, 0, store)
    offender = job.start("the bad rank", offend_as_rank, 1, store)
    return Incident("bad_rank", [(offender, True)], [peer], may_replace=True)


def prepare_wave(job, number, asserts):
    """Starts processes for this many asserts. Only the last incident may replace the worker."""
    incidents, left = [], asserts - 1
    for chosen in itertools.cycle(ORDINARY):
        if left == 0:
            break
        incidents.append(prepare_bugs(job, chosen[:left]))
        left -= len(incidents[-1].offenders)
    last = prepare_ranks(job) if number % 2 else prepare_bugs(job, [bugs.queued_backward], True)
    incidents.append(last)
    await_start([child for incident in incidents for child in incident.children()])
    return incidents


def check_errors(incident):
    for child in incident.children():
        require(child.receive_or_end() is None, f"{child} got a result, not an error")
    for child, in_loss in incident.offenders:
        text = child.stderr()
        require(ASSERT_ERROR in text, f"{child} did not get '{ASSERT_ERROR}'")
        lines = ASSERT_LINE.findall(text)
        require(lines, f"{child} did not get the text of its assert")
        require(any("Loss.cu" in line for line in lines) == in_loss, f"{child} got another's text")
    for child in incident.peers:
        require(re.search("CUDA error|NCCL", child.stderr()), f"{child} ended for another reason")


def set_off(job, busy, incident, restarts):
    """Returns the broker's status once it is all over."""
    incident.since = time.monotonic()
    for child in incident.children():
        child.send(incident.since + 0.005)
    check_errors(incident)
    status, _ = job.broker.settled(without=incident.children())
    busy.await_steps(3)
    incident.until = time.monotonic()
    incident.replaced = status["restarts"] > restarts
    for child in incident.children():
        job.dismiss(child)
    return status


def report(job, incidents, starts, steps):
    asserts = sum(len(incident.offenders) for incident in incidents)
    job.figure(f"offenders: {asserts} of {asserts} got the error and the text")
    pauses, by_name = {False: [], True: []}, collections.defaultdict(list)
    for incident in incidents:
        pause = longest_step(steps, incident.since, incident.until)
        pauses[incident.replaced].append(pause)
        by_name[incident.name, incident.replaced].append(pause)
    for (name, replaced), seconds in by_name.items():
        job.time_figure(f"  {name}, {'worker replaced' if replaced else 'survived'}", seconds)
    job.time_figure("longest step when the context survived", pauses[False], SURVIVED_TARGET)
    job.time_figure("longest step when it did not", pauses[True], REPLACED_TARGET)
    job.time_figure("longest step while offenders start", [longest_step(steps, *s) for s in starts])


def run(job):
    asserts, waves = (100, 6) if job.full_size else (20, 2)
    busy = BusyJobs(job)
    incidents, starts, restarts = [], [], 0
    # Offenders start in waves, so that their use of the cores is no part of a measured pause.
    for number in range(waves):
        since = time.monotonic()
        wave = prepare_wave(job, number, (asserts + number) // waves)
        busy.await_steps(3)
        starts.append((since, time.monotonic()))
        for incident in wave:
            restarts = set_off(job, busy, incident, restarts)["restarts"]
        incidents += wave
    report(job, incidents, starts, busy.finish())
    needless = {each.name for each in incidents if each.replaced and not each.may_replace}
    require(not needless, f"the context did not survive {sorted(needless)}")
    require(job.broker.status()["restarts"] == restarts, "the worker was replaced afterwards")


if __name__ == "__main__":
    fault_job.main("asserts", __doc__, run)
