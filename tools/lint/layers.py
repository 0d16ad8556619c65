"""Checks that each folder includes only the folders and libraries that it may.

Run it from the root of the checkout, with the files to check as arguments.
"""

import argparse
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Client libraries load into other people's processes, so libuv and spdlog stay out of them.
MAY_INCLUDE: dict[str, set[str]] = {
    "ipc": set(),
    "kernels": set(),
    "broker": {"ipc", "kernels", "libuv", "spdlog"},
    "clientlib": {"ipc"},
    "tools": {"clientlib", "libuv", "spdlog"},
}
UNRESTRICTED = {"tests", "docs"}
FOLDERS = MAY_INCLUDE.keys() | UNRESTRICTED

# The owner of a header, by the first part of its name.
OWNERS = {folder: folder for folder in FOLDERS} | {
    "ctxbroker": "clientlib",
    "spdlog": "spdlog",
    "uv": "libuv",
    "uv.h": "libuv",
}
INCLUDE = re.compile(r'\s*#\s*include\s*[<"]([^>"]+)[>"]')


def owner_of(header: str, includer: Path) -> str | None:
    neighbour = includer.parent / header
    path = os.path.relpath(neighbour) if neighbour.is_file() else os.path.normpath(header)
    return OWNERS.get(Path(path).parts[0])


def violations(file: Path) -> Iterator[str]:
    folder = file.parts[0]
    if folder in UNRESTRICTED:
        return
    if folder not in MAY_INCLUDE:
        yield f"{file}: C++ belongs in one of {', '.join(sorted(FOLDERS))}"
        return
    for number, line in enumerate(file.read_text(errors="replace").splitlines(), start=1):
        if include := INCLUDE.match(line):
            owner = owner_of(include[1], file)
            if owner and owner != folder and owner not in MAY_INCLUDE[folder]:
                yield f"{file}:{number}: {folder}/ may not include {include[1]}, from {owner}"


def main() -> int:
    example = "Example: python3 tools/lint/layers.py ipc/*.cpp"
    parser = argparse.ArgumentParser(description=__doc__, epilog=example)
    parser.add_argument("files", type=Path, nargs="+")
    found = [violation for file in parser.parse_args().files for violation in violations(file)]
    for violation in found:
        print(violation)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
