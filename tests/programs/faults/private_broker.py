"""The broker of the `ctxbroker run --private` around this process, through its commands."""

import json
import os
import subprocess
import time
from pathlib import Path

from children import ANSWER_SECONDS, Failure, require


class PrivateBroker:
    def __init__(self):
        self.name = os.environ.get("CTXBROKER_NAME", "")
        if not self.name.startswith("private-"):
            raise SystemExit("this job faults its broker, so run it with `ctxbroker run --private`")
        drop_ins = Path(os.environ["LD_LIBRARY_PATH"].split(":")[0])
        self.program = drop_ins.parents[1] / "bin/ctxbroker"
        self.log_file = Path(self.status()["log_file"])

    def output(self, *words):
        command = [self.program, *words, "--broker", self.name]
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=ANSWER_SECONDS)
        except subprocess.TimeoutExpired:
            raise Failure(f"`ctxbroker {words[0]}` hung for {ANSWER_SECONDS} s") from None
        require(done.stdout, f"`ctxbroker {words[0]}` failed: {done.stderr}")
        return done.stdout

    def report(self, command):
        """What the command's JSON says about the broker, and about its clients by their pids."""
        report = json.loads(self.output(command, "--json"))
        require(report["brokers"], "the broker has ended")
        return report["brokers"][0], {each["pid"]: each for each in report.get("clients", [])}

    def status(self):
        return self.report("status")[0]

    def settled(self, without=()):
        """As report("ps"), once the broker is ready and these children's sessions have ended."""
        deadline = time.monotonic() + ANSWER_SECONDS
        while True:
            status, clients = self.report("ps")
            left = [str(child) for child in without if child.pid in clients]
            if status["state"] == "ready" and not left:
                return status, clients
            problem = f"the broker stays {status['state']}, with dead clients {left}"
            require(time.monotonic() < deadline, problem)
            time.sleep(0.01)

    def require_restorable(self, children):
        """Returns the broker's status."""
        status, clients = self.settled()
        for child in children:
            require(child.pid in clients, f"{child} has no session")
            reason = clients[child.pid]["not_restorable"]
            require(reason is None, f"{child} could not be restored: {reason}")
        return status

    def log(self):
        return self.log_file.read_text(errors="replace") if self.log_file.exists() else ""
