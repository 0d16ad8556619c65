# shellcheck shell=bash
# Shared by the scripts in tools/. Sourcing it moves to the root of the checkout.

set -euo pipefail
CDPATH='' cd -P "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.."

# Everything that comes from PyPI goes here. cmake/cuda_toolkit.cmake knows this folder too.
readonly deps=.deps
readonly venv=$deps/venv
jobs=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}

say() { printf '\n== %s\n' "$*"; }

die() {
  printf '%s: %s\n' "${0##*/}" "$*" >&2
  exit 1
}

have() { command -v "$1" >/dev/null; }

# Prints the path of clang-format 14, or fails. Other versions lay the same code out differently.
find_clang_format() {
  local tool
  for tool in clang-format-14 clang-format "$venv/bin/clang-format"; do
    if [[ $("$tool" --version 2>/dev/null) == *'version 14.'* ]]; then
      command -v "$tool"
      return
    fi
  done
  return 1
}

# Prints the name of the best clang-tidy, or fails. Version 22 skips the system's headers, which
# makes it several times as fast.
find_clang_tidy() { command -v clang-tidy-22 || command -v clang-tidy; }

# Prints the name of a clang++ of version 16 or later that has libFuzzer, or fails.
find_fuzzing_clang() {
  local tool
  for tool in clang++-{16..22} clang++; do
    if "$tool" -fsanitize=fuzzer,address -x c++ -o /dev/null - &>/dev/null <<<'
      static_assert(__clang_major__ >= 16, "");
      extern "C" int LLVMFuzzerTestOneInput() { return 0; }'; then
      echo "$tool"
      return
    fi
  done
  return 1
}

# configure FOLDER [CMAKE OPTION...]
configure() {
  local folder=$1
  shift
  if have ccache; then set -- -DCMAKE_CXX_COMPILER_LAUNCHER=ccache "$@"; fi
  # Unlike -G, the variable leaves a folder that has another generator as it is.
  CMAKE_GENERATOR=${CMAKE_GENERATOR:-Ninja} cmake -S . -B "$folder" --log-level=WARNING "$@"
}

# Lets ccache serve a clone in another folder.
export CCACHE_BASEDIR=$PWD CCACHE_NOHASHDIR=1
# Without this, ccache skips every file that uses precompiled headers.
export CCACHE_SLOPPINESS=pch_defines,time_macros
export CMAKE_BUILD_PARALLEL_LEVEL=$jobs
