"""What CuPy's and Triton's kernels print and assert reaches their own process, and no other.

Run it with: ctxbroker run --private -- python3 device_output.py
"""

import importlib
import os
import re

import fault_job
from children import ASSERT_ERROR, ASSERT_LINE, ask_all, await_start, libc, require

THREADS, LAUNCHES = 128, 5
MARK = "synchronized\n"


def first_value(tag, number):
    return tag * 1_000_000 + number * THREADS * LAUNCHES


def print_rounds(pipe, library, tag):
    """Prints a round for each number that it gets, and fails an assert for None."""
    kernels = importlib.import_module(f"{library}_output")
    kernels.synchronize()
    number = 0
    while number is not None:
        for launch in range(LAUNCHES):
            kernels.print_values(first_value(tag, number) + launch * THREADS, THREADS)
        # This kernel has no parameter, so its launches are alike in all processes.
        for _ in range(tag if library == "cupy" else 0):
            kernels.greet()
        kernels.check_limit(THREADS, THREADS)
        kernels.synchronize()
        libc.fflush(None)
        os.write(1, MARK.encode())
        pipe.send("printed")
        number = pipe.recv()
    kernels.check_limit(THREADS // 2, THREADS)
    kernels.synchronize()
    pipe.send("no error")


def check_printed(child, library, tag, rounds):
    *printed, rest = child.stdout().split(MARK)
    require(len(printed) == rounds and not rest, f"{child} has text after its synchronize: {rest}")
    for number, text in enumerate(printed):
        first, greetings = first_value(tag, number), tag if library == "cupy" else 0
        values = sorted(map(int, re.findall(r"value: (\d+)$", text, re.M)))
        require(
            values == list(range(first, first + THREADS * LAUNCHES))
            and text.count("greeting\n") == greetings
            and text.count("\n") == len(values) + greetings,
            f"in round {number}, {child} was to print {THREADS * LAUNCHES} values from {first} and "
            f"{greetings} greetings; it has {len(values)} values and {text.count('greeting')} "
            f"greetings, in {text[:200]!r} ... {text[-200:]!r}",
        )


def run(job):
    rounds = 20 if job.full_size else 5
    printers = {}
    for tag, library in enumerate(["cupy", "cupy", "triton", "triton"], 1):
        printers[job.start(f"{library} {tag}", print_rounds, library, tag)] = library, tag
    await_start(printers)
    for number in range(1, rounds):
        ask_all(printers, number)

    for offender in list(printers)[::2]:
        identity = printers.pop(offender)
        offender.send(None)
        ask_all(printers, rounds)
        require(offender.receive_or_end() is None, f"{offender} got no error")
        require(ASSERT_ERROR in offender.stderr(), f"{offender} did not get '{ASSERT_ERROR}'")
        require(ASSERT_LINE.search(offender.stderr()), f"{offender} did not get its assert's text")
        check_printed(offender, *identity, rounds)
        job.broker.settled(without=[offender])
        job.dismiss(offender)
        ask_all(printers, rounds + 1)
        rounds += 2
    for child, identity in printers.items():
        check_printed(child, *identity, rounds)
        require("Assertion" not in child.stderr(), f"{child} got another's assert")
    require("value: " not in job.broker.log(), "a kernel's text is in the broker's log")
    job.figure(f"4 processes each had their own text, and only that, in up to {rounds} rounds")
    job.figure(f"2 asserts failed only their process; restarts: {job.broker.status()['restarts']}")


if __name__ == "__main__":
    fault_job.main("device_output", __doc__, run)
