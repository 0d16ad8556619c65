"""For scripts that run themselves, in an own context and under `ctxbroker run`, and compare."""

import argparse
import os
import shlex
import shutil
import subprocess
import sys


def parse_options(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Adds `--ctxbroker`, and `--one-side`, which `run_side` gives to the script."""
    parser.add_argument("--ctxbroker", default="ctxbroker", metavar="PATH", help="the command")
    parser.add_argument("--one-side", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.one_side and shutil.which(options.ctxbroker) is None:
        parser.error(f"cannot run {options.ctxbroker}; give its path with --ctxbroker")
    return options


def run_side(prefix: list[str], *options: str, **variables: str) -> bytes:
    """Runs this script again behind `prefix`, and returns what it printed. Exits if it fails."""
    command = [*prefix, sys.executable, sys.argv[0], "--one-side", *options]
    child = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, check=False)
    if child.returncode != 0:
        sys.exit(f"{shlex.join(command)} ended with status {child.returncode}")
    return child.stdout
