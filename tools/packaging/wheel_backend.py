"""scikit-build-core's build backend, with NVIDIA's wheels added where the machine lacks CUDA.

They are hundreds of megabytes, so pyproject.toml does not ask for them outright.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from scikit_build_core import build

HERE = Path(__file__).resolve().parent
Settings = dict[str, list[str] | str] | None

build_sdist = build.build_sdist
get_requires_for_build_sdist = build.get_requires_for_build_sdist
prepare_metadata_for_build_wheel = build.prepare_metadata_for_build_wheel


def missing_nvidia_wheels() -> list[str]:
    """Asks the build's own search. Before there is a CMake to run that, all count as missing."""
    found = ""
    if cmake := shutil.which("cmake"):
        search = [cmake, "-P", str(HERE.parent / "cmake/cuda_toolkit.cmake")]
        found = subprocess.run(search, capture_output=True, text=True).stdout
    return [
        wheel
        for wheel in (HERE / "nvidia-wheels.txt").read_text().splitlines()
        if wheel.startswith("nvidia-")
        and ("found nccl.h" if "nccl" in wheel else "found nvcc") not in found
    ]


def append_installed(variable: str, part: str) -> None:
    """Appends the folder `part` of the build environment's packages to a search path."""
    folders = [str(folder) for root in sys.path if (folder := Path(root, part)).is_dir()]
    os.environ[variable] = os.pathsep.join(filter(None, [os.environ.get(variable), *folders]))


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    if not all(map(shutil.which, ("gcc", "g++"))):  # nvcc runs gcc, whatever $CXX is.
        sys.exit("g++ is missing. Install it, or your system's equivalent: apt-get install g++")
    return [*build.get_requires_for_build_wheel(config_settings), *missing_nvidia_wheels()]


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    append_installed("PATH", "nvidia/cu13/bin")
    append_installed("CMAKE_INCLUDE_PATH", "nvidia/nccl/include")
    return str(build.build_wheel(wheel_directory, config_settings, metadata_directory))
