"""Runs ddp_digits.py with 32 ranks, and measures its GPU memory outside tensors."""

from harness import gpu
from harness.brokers import SHARED
from harness.catalog import JOB_FOLDER, MANY_RANKS, OK_LINE
from harness.job_process import JobProcess, torchrun

RANKS = 32


class PausedJob(JobProcess):
    def __init__(self, launcher, broker, ranks):
        self.ranks = ranks
        self.folder = launcher.new_file()
        self.folder.mkdir()
        call = [JOB_FOLDER / "paused.py", self.folder, JOB_FOLDER / "ddp_digits.py"]
        super().__init__(launcher, MANY_RANKS, broker, ["--devices", ranks], torchrun(ranks, *call))

    def tensor_mib(self):
        """Waits until every rank has paused. Returns None if that never happens."""
        if not self.reaches(lambda: len(list(self.folder.glob("*.mib"))) == self.ranks):
            return None
        return sum(int(file.read_text()) for file in self.folder.glob("*.mib"))

    def release(self):
        (self.folder / "release").touch()
        self.finish(max(self.time_left(), 10))
        return self.result(OK_LINE)


def run(launcher, report):
    empty = gpu.settled_mib()
    # Both start at once to save time. The native rank's memory is what its exit gives back.
    with PausedJob(launcher, None, 1) as native, PausedJob(launcher, SHARED, RANKS) as brokered:
        native_tensors, tensors = native.tensor_mib(), brokered.tensor_mib()
        with_both = gpu.settled_mib()
        native_problem, _ = native.release()
        without_native = gpu.settled_mib()
        problem, lines = brokered.release()
    launcher.brokers.stop()

    problems = [problem, native_problem and f"native: {native_problem}"]
    detail = f"{brokered.seconds:.0f} s: {lines}"
    if tensors is not None:
        outside = without_native - empty - tensors
        detail += f"; MiB outside tensors: {outside} for {RANKS} ranks ({tensors} in tensors)"
        if native_tensors is not None:
            one = with_both - without_native - native_tensors
            detail += f", native {RANKS} x {one} = {RANKS * one}"
            if not 0 < outside < RANKS * one:
                problems.append("no memory was saved, or another program disturbed the measurement")
    report.verdict(MANY_RANKS, "; ".join(filter(None, problems)), detail)
