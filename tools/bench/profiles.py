#!/usr/bin/env python3
"""Compares torch.profiler and --trace under `ctxbroker run` with a native profile of ResNet-50.

Exits with 1 if a run fails, or if the kernels' names or counts differ.
"""

import argparse
import collections
import json
import sys
import tempfile
import time
from pathlib import Path

from sides import parse_options, run_side

BATCH = 128
STEPS = 3


def train(profile: Path | None) -> None:
    """Prints when the measured steps begin, in microseconds since 1970."""
    import torch
    import torchvision

    model = torchvision.models.resnet50().cuda()
    images = torch.randn(BATCH, 3, 224, 224, device="cuda")

    def run() -> None:
        for _ in range(STEPS):
            model(images).sum().backward()
        torch.cuda.synchronize()

    run()
    time.sleep(0.02)
    print(time.time() * 1e6)
    time.sleep(0.02)
    if profile is None:
        run()
        return
    with torch.profiler.profile() as profiler:
        run()
    profiler.export_chrome_trace(str(profile))


def kernels_in(path: Path, start: float = 0) -> tuple[collections.Counter[str], float]:
    """The count of each kernel, and the milliseconds of all."""
    trace = json.loads(path.read_bytes())
    events = trace["traceEvents"] if isinstance(trace, dict) else trace
    kernels = [event for event in events if event.get("cat") == "kernel" and event["ts"] >= start]
    names = collections.Counter(str(kernel["name"]) for kernel in kernels)
    return names, sum(float(kernel["dur"]) for kernel in kernels) / 1000


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for the three traces")
    parser.add_argument("--profile", type=Path, help=argparse.SUPPRESS)
    options = parse_options(parser)
    if options.one_side:
        train(options.profile)
        return 0

    run = [options.ctxbroker, "run", "--private"]
    with tempfile.TemporaryDirectory() as scratch:
        folder: Path = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        own, profiled, traced = (folder / f"{name}.json" for name in ("own", "profiler", "trace"))
        run_side([], "--profile", str(own))
        run_side([*run, "--"], "--profile", str(profiled))
        start = float(run_side([*run, "--trace", str(traced), "--"]))
        sides = {
            "own context": kernels_in(own),
            "torch.profiler": kernels_in(profiled),
            "--trace": kernels_in(traced, start),
        }

    own_names, own_time = sides["own context"]
    if not own_names:
        sys.exit("the native profile has no kernel; PyTorch needs a GPU and NVIDIA's CUPTI")
    print(f"{'':16}{'kernels':>8}{'GPU ms':>9}{'ratio':>7}  names and counts")
    for side, (names, milliseconds) in sides.items():
        verdict = "equal" if names == own_names else "DIFFER"
        ratio = milliseconds / own_time
        print(f"{side:16}{names.total():8}{milliseconds:9.1f}{ratio:7.3f}  {verdict}")
        for name in (names - own_names) + (own_names - names):
            print(f"    {names[name]} for {own_names[name]}: {name[:200]}")
    return 0 if all(names == own_names for names, _ in sides.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
