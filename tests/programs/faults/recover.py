"""With --recover, a server answers the request after a bad one. Without it, the error stays.

Run it with: ctxbroker run --private --recover -- python3 recover.py
"""

import os
import time

import bugs
import fault_job
import torch
from children import ASSERT_ERROR, ASSERT_LINE, await_start, require

# Small whole numbers, so that the GPU and the CPU agree exactly.
TABLE = (torch.arange(bugs.ROWS * 64) * 7 % 11 - 5).view(bugs.ROWS, 64).float()
WEIGHTS = (torch.arange(64 * 16) * 5 % 7 - 3).view(64, 16).float()
# A request has tokens, and whether it writes to an illegal address.
BAD_REQUESTS = {
    "an assert": (([3, bugs.ROWS], False), ASSERT_ERROR),
    "an illegal address": (([3, 4], True), bugs.ILLEGAL_ADDRESS_ERROR),
}


def answer(table, weights, tokens):
    rows = torch.nn.functional.embedding(torch.tensor(tokens, device=table.device), table)
    return (rows @ weights).cpu().tolist()


def serve(pipe, recover):
    """Answers each request with its result, or with the text of its error."""
    torch.set_num_threads(1)
    if not recover:
        del os.environ["CTXBROKER_RECOVER"]
    table, weights = TABLE.cuda(), WEIGHTS.cuda()
    answer(table, weights, [0, 1])
    pipe.send("ready")
    while True:
        tokens, illegal = pipe.recv()
        try:
            bugs.illegal_address(illegal)
            pipe.send(answer(table, weights, tokens))
        except RuntimeError as error:
            pipe.send(str(error))


def require_right_answer(server, tokens):
    got = server.ask((tokens, False))
    require(got == answer(TABLE, WEIGHTS, tokens), f"{server} answered {tokens} with {got}")


def require_error(server, request, error):
    got = server.ask(request)
    require(isinstance(got, str) and error in got, f"{server} answered {got}, not '{error}'")


def check_recovery(job, server, count):
    seconds = {name: [] for name in BAD_REQUESTS}
    for number in range(count):
        for name, (request, error) in BAD_REQUESTS.items():
            lines, since = len(ASSERT_LINE.findall(server.stderr())), time.monotonic()
            require_error(server, request, error)
            require_right_answer(server, [number, number + 50])
            seconds[name].append(time.monotonic() - since)
            require_right_answer(server, [number + 1, 99])
            printed = len(ASSERT_LINE.findall(server.stderr())) > lines
            require(printed == (error == ASSERT_ERROR), f"after {name}, assert's text: {printed}")
    for name, each in seconds.items():
        job.time_figure(f"from {name} to the next right answer", each)
    client = job.broker.settled()[1].get(server.pid, {})
    shown = client.get("recover"), client.get("faults")
    require(shown == (True, 2 * count), f"`ps` shows recover and faults as {shown}")


def run(job):
    require(os.environ.get("CTXBROKER_RECOVER") == "1", "this job needs `ctxbroker run --recover`")
    torch.set_num_threads(1)
    server = job.start("the server with --recover", serve, True)
    others = [job.start("a server without --recover", serve, False) for _ in BAD_REQUESTS]
    await_start([server, *others])
    check_recovery(job, server, 5 if job.full_size else 2)
    for other, (request, error) in zip(others, BAD_REQUESTS.values(), strict=True):
        require_right_answer(other, [1, 2])
        require_error(other, request, error)
        for _ in range(3):
            require_error(other, ([1, 2], False), error)
        require_right_answer(server, [1, 2])
    job.figure("without --recover: both errors stayed")


if __name__ == "__main__":
    fault_job.main("recover", __doc__, run)
