"""Seven jobs that train without a break, and compare their bits with an undisturbed run's.

Each repeats one run of STEPS steps from the same weights. The first runs are undisturbed. Every
later one must give the same losses and end with the same weights.
"""

import array
import hashlib
import itertools
import time

import torch
from children import ANSWER_SECONDS, ASSERT_LINE, ask_all, await_start, fork, require
from torch_setup import begin
from trainings import BATCHES, ONE_PROCESS, DataParallel

STEPS = 100
SPIN_CYCLES = 2_000_000  # About 1 ms, so that a job nearly always has work on the GPU.


def train(pipe, steps_done, make_training, *arguments):
    """Stops after the run in which a message comes. Answers with its runs and its steps' ends."""
    begin()
    training, ends = make_training(*arguments), array.array("d")

    def run():
        training.reset()
        losses = array.array("d")
        for step in range(STEPS):
            torch.cuda._sleep(SPIN_CYCLES)
            losses.append(training.step(step % BATCHES))
            ends.append(time.monotonic())
            steps_done.value += 1
        assert min(losses[-BATCHES:]) < losses[0], "it did not learn"
        digest = hashlib.sha256(losses)
        for parameter in training.parameters:
            digest.update(parameter.detach().cpu().numpy().tobytes())
        return digest.digest()

    undisturbed = run()
    training.agree(False)
    assert run() == undisturbed, "two undisturbed runs differ"
    pipe.send("ready")
    for runs in itertools.count(1):
        assert run() == undisturbed, f"run {runs} differs from the undisturbed run"
        if training.agree(pipe.poll()):
            break
    pipe.send((runs, ends))
    time.sleep(3600)  # A rank must not leave before its peer has finished.


class BusyJobs:
    def __init__(self, job):
        self.job = job
        self.children, self.counters = [], []
        store = job.new_store()
        for rank in range(2):
            self.start(f"busy DataParallel rank {rank}", DataParallel, rank, store)
        for training in ONE_PROCESS:
            self.start(f"busy {training.__name__}", training)
        await_start(self.children)
        self.began = time.monotonic()
        job.broker.require_restorable(self.children)

    def start(self, name, *training):
        self.counters.append(fork.RawValue("q"))
        self.children.append(self.job.start(name, train, self.counters[-1], *training))

    def await_steps(self, steps):
        """Returns when each has ended this many more steps."""
        goals = [counter.value + steps for counter in self.counters]
        deadline = time.monotonic() + ANSWER_SECONDS
        for child, counter, goal in zip(self.children, self.counters, goals, strict=True):
            while counter.value < goal:
                for each in self.children:
                    each.require_alive()
                require(time.monotonic() < deadline, f"{child} hung for {ANSWER_SECONDS} s")
                time.sleep(0.002)

    def finish(self):
        """Returns the start and the end of each step since all were ready."""
        self.job.broker.require_restorable(self.children)
        answers = ask_all(self.children, "stop")
        for child in self.children:
            require(not ASSERT_LINE.search(child.stderr()), f"{child} got another's assert")
        runs = [count for count, _ in answers]
        self.job.figure(
            f"busy jobs: 7 of 7 had the undisturbed bits after each of {min(runs)} to {max(runs)} "
            f"runs of {STEPS} steps"
        )
        steps = [step for _, ends in answers for step in itertools.pairwise(ends)]
        return [(start, end) for start, end in steps if start >= self.began]


def longest_step(steps, since, until):
    """The seconds of the longest step that overlaps the period."""
    return max((end - start for start, end in steps if end > since and start < until), default=0)
