"""Runs clang-tidy on the files whose present inputs it has not passed before.

A pass is remembered under a hash of the tool, its settings, the compile command and every file that
the compiler reads. The checkout's own path is left out, so all clones share the results.
"""

import argparse
import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

from layers import FOLDERS

ROOT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ctxbroker" / "tidy"
KEEP_SECONDS = 30 * 24 * 3600


@dataclass(frozen=True)
class Unit:
    """A source file, and how the build compiles it."""

    source: Path
    directory: Path
    command: tuple[str, ...]


def without_precompiled_headers(entry: dict[str, str]) -> dict[str, str]:
    """They are gcc's, and would hide an #include that is missing."""
    return entry | {"command": re.sub(r" -Winvalid-pch -include .*?\.hxx\"?", "", entry["command"])}


def read_units(build: Path) -> dict[Path, Unit]:
    """The first compilation of each source that is not generated. Also writes clang-tidy's list."""
    listed = json.loads((build / "compile_commands.json").read_text())
    entries = [without_precompiled_headers(entry) for entry in listed]
    (build / "tidy").mkdir(exist_ok=True)
    (build / "tidy/compile_commands.json").write_text(json.dumps(entries))
    units: dict[Path, Unit] = {}
    for entry in entries:
        source = Path(entry["file"]).resolve()
        if not source.is_relative_to(build):
            command = tuple(shlex.split(entry["command"]))
            units.setdefault(source, Unit(source, Path(entry["directory"]), command))
    return units


@functools.cache
def inputs_of(unit: Unit) -> list[Path]:
    """The files that the compiler reads for `unit`. Empty if one of them is missing."""
    output = unit.command.index("-o")
    command = [*unit.command[:output], *unit.command[output + 2 :], "-M", "-MT", "unit"]
    scan = subprocess.run(command, cwd=unit.directory, capture_output=True, text=True)
    if scan.returncode != 0:
        return []
    names = re.findall(r"(?:\\.|[^\s\\])+", scan.stdout.removeprefix("unit:"))
    return [unit.directory / re.sub(r"[\\$]([ #$])", r"\1", name) for name in names]


def unit_for(file: Path, units: dict[Path, Unit]) -> Unit | None:
    """The unit of a source file, or one that includes a header."""
    if file in units or file.suffix == ".cpp":
        return units.get(file)
    nearest_first = sorted(
        units.values(),
        key=lambda unit: (unit.source.stem != file.stem, unit.source.parent != file.parent),
    )
    return next((unit for unit in nearest_first if file in inputs_of(unit)), None)


def digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


cached_digest = functools.cache(digest)


@functools.cache
def tool_version(tool: str) -> str:
    return subprocess.check_output([tool, "--version"], text=True).partition("Host CPU")[0]


def record_for(unit: Unit, tool: str) -> Path | None:
    """The file in the cache that exists once `unit` has passed."""
    inputs = inputs_of(unit)
    if not inputs:
        return None
    settings = [folder / ".clang-tidy" for folder in unit.source.parents]
    files = [Path(__file__).resolve(), *filter(Path.exists, settings), *inputs]
    contents = [f"{file} {cached_digest(file)}" for file in files]
    key = "\0".join([tool_version(tool), *unit.command, *contents])
    return CACHE / hashlib.sha256(key.replace(str(ROOT), "").encode()).hexdigest()


def check(file: Path, units: dict[Path, Unit], build: Path, tool: str) -> str | None:
    """Returns the findings, which are empty for a pass, or None if `file` has passed before."""
    unit = unit_for(file, units)
    record = record_for(unit, tool) if unit else None
    if record and record.exists():
        record.touch()
        return None
    # The filter is anchored because the build tree has folders of the same names. For a file that
    # the build does not compile, clang-tidy borrows a neighbour's command.
    ours = f"^{re.escape(str(ROOT))}/({'|'.join(FOLDERS)})/"
    source = unit.source if unit else file
    command = [tool, "--quiet", f"-p={build}/tidy", f"--header-filter={ours}", str(source)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode != 0:
        return f"{result.stdout}{result.stderr}clang-tidy exited with {result.returncode}\n"
    # A file that was edited during the run may have passed in its new form only.
    inputs = inputs_of(unit) if unit else []
    if record and all(cached_digest(path) == digest(path) for path in inputs):
        record.touch()
    return ""


def forget_old_passes() -> None:
    for record in CACHE.iterdir():
        if record.stat().st_mtime < time.time() - KEEP_SECONDS:
            record.unlink(missing_ok=True)


def main() -> int:
    example = "Example: python3 tools/lint/tidy.py build ipc/ring.cpp"
    parser = argparse.ArgumentParser(description=__doc__, epilog=example)
    parser.add_argument("--tool", default="clang-tidy")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("build", type=Path, help="the folder that holds compile_commands.json")
    parser.add_argument("files", type=Path, nargs="+")
    arguments = parser.parse_args()
    build = arguments.build.resolve()
    units = read_units(build)
    CACHE.mkdir(parents=True, exist_ok=True)
    forget_old_passes()

    unchanged = failed = 0
    pool = ThreadPoolExecutor(arguments.jobs)
    try:
        runs = {
            pool.submit(check, file.resolve(), units, build, arguments.tool): file
            for file in arguments.files
        }
        for run in as_completed(runs):
            findings = run.result()
            if findings is None:
                unchanged += 1
                continue
            failed += bool(findings)
            verdict = "FAILED" if findings else "ok"
            print(f"{verdict} {os.path.relpath(runs[run])}\n{findings}", end="", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    print(f"clang-tidy: {len(runs)} files, {unchanged} unchanged, {failed} with findings")
    return 1 if failed else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
