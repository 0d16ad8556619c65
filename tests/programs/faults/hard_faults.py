"""Seven idle jobs go on with the right results after illegal addresses and killed workers.

Run it with: ctxbroker run --private --devices 2 -- python3 hard_faults.py
"""

import os
import signal
import time

import bugs
import fault_job
import holdings
import torch
from children import ask_all, await_start, fork, require
from torch_setup import begin

TARGET = 2
OFFENDERS_AT_ONCE = 5  # Those that wait for their turn must be restored too.
# A killed worker may take commands for a moment, and those would count as work in flight.
KILL_SECONDS = 0.1


def hold(pipe, holding, *arguments):
    """Does a round at its start, and one for each message."""
    begin()
    for _ in holding(*arguments):
        torch.cuda.synchronize()
        pipe.send("right")
        pipe.recv()


def offend(pipe):
    torch.set_num_threads(1)
    bugs.illegal_address(False)
    torch.cuda.synchronize()
    pipe.send("ready")
    pipe.recv()
    try:
        bugs.illegal_address(True)
        torch.cuda.synchronize()
        pipe.send("no error")
    except RuntimeError as error:
        pipe.send(str(error))
    os._exit(0)


def start_idle_jobs(job):
    alone = [
        holdings.tensors,
        holdings.pinned_memory,
        holdings.captured_graph,
        holdings.model,
        holdings.variables,
    ]
    idle = [job.start(f"idle {each.__name__}", hold, each) for each in alone]
    store = job.new_store()
    for side, end in enumerate(fork.Pipe()):
        idle.append(job.start(f"idle sharer {side}", hold, holdings.shared_tensor, side, end))
        idle.append(job.start(f"idle rank {side}", hold, holdings.communicator, side, store))
    await_start(idle)
    return idle


def time_illegal_address(job, idle, offender):
    since = time.monotonic()
    error = offender.ask("go")
    require(bugs.ILLEGAL_ADDRESS_ERROR in error, f"{offender} got: {error}")
    ask_all(idle, "next")
    seconds = time.monotonic() - since
    job.dismiss(offender)
    return seconds


def time_kill(idle, worker_pid):
    since = time.monotonic()
    os.kill(worker_pid, signal.SIGKILL)
    time.sleep(KILL_SECONDS)
    ask_all(idle, "next")
    return time.monotonic() - since


def run(job):
    count = 20 if job.full_size else 2
    idle = start_idle_jobs(job)
    job.broker.require_restorable(idle)
    since = time.monotonic()
    ask_all(idle, "next")
    job.time_figure("right results with no fault", [time.monotonic() - since])

    offenders, after_addresses, after_kills = [], [], []
    for number in range(count):
        if not offenders:
            for _ in range(min(OFFENDERS_AT_ONCE, count - number)):
                offenders.append(job.start("illegal_address", offend))
            await_start(offenders)
        after_addresses.append(time_illegal_address(job, idle, offenders.pop()))
        after_kills.append(time_kill(idle, job.broker.require_restorable(idle)["worker_pid"]))
        status = job.broker.require_restorable(idle)
        require(status["sessions_lost"] == 0, f"a kill lost {status['sessions_lost']} sessions")
        faults, restarts = 2 * (number + 1), status["restarts"]
        require(restarts == faults, f"{faults} faults led to {restarts} restarts")
    job.figure(f"idle jobs: 7 of 7 had the right results after each of {2 * count} faults")
    job.time_figure("right results after an illegal address", after_addresses, TARGET)
    job.time_figure("right results after a killed worker", after_kills, TARGET)


if __name__ == "__main__":
    fault_job.main("hard_faults", __doc__, run)
