"""Lists the calls that cuda.h, nccl.h and nvml.h declare and a build's drop-ins do not export."""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

DROP_INS = {
    "cuda.h": "libcuda.so.1",
    "nccl.h": "libnccl.so.2",
    "nvml.h": "devices/libnvidia-ml.so.1",
}
# A line of gcc's -aux-info, such as: /* cuda.h:12:NC */ extern CUresult cuInit (unsigned int);
PROTOTYPE = re.compile(r"^/\* (.*):\d+:[NO]C \*/ extern [^(]*?(\w+) \(", re.M)


def declared(header: Path, folders: list[Path]) -> set[str]:
    """The symbols that a program can link to through `header`, with either default stream."""
    names: set[str] = set()
    with tempfile.NamedTemporaryFile("r") as listing:
        for defines in ([], ["-DCUDA_API_PER_THREAD_DEFAULT_STREAM"]):
            options = ["-fsyntax-only", "-w", "-aux-info", listing.name, *defines]
            includes = [f"-I{folder}" for folder in folders]
            subprocess.run(["gcc", *options, *includes, "-x", "c", str(header)], check=True)
            found = PROTOTYPE.findall(Path(listing.name).read_text())
            names |= {name for file, name in found if file == str(header)}
    return names


def exported(library: Path) -> set[str]:
    command = ["nm", "--dynamic", "--defined-only", str(library)]
    return {line.split()[-1] for line in subprocess.check_output(command, text=True).splitlines()}


def main() -> int:
    example = "Example: python3 tools/lint/missing_calls.py build /usr/local/cuda/include"
    parser = argparse.ArgumentParser(description=__doc__, epilog=example)
    parser.add_argument("build", type=Path, help="the build folder")
    parser.add_argument("folders", type=Path, nargs="+", help="the folders of NVIDIA's headers")
    arguments = parser.parse_args()
    for name, drop_in in DROP_INS.items():
        headers = [folder / name for folder in arguments.folders if (folder / name).is_file()]
        if not headers:
            sys.exit(f"none of the folders has {name}")
        calls = declared(headers[0], arguments.folders)
        if not calls:
            sys.exit(f"found no call in {headers[0]}")
        missing = sorted(calls - exported(arguments.build / "lib/ctxbroker" / drop_in))
        print(f"{name}: {drop_in} lacks {len(missing)} of {len(calls)} symbols")
        for call in missing:
            print(f"  {call}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
