"""Runs one program or shard in this process: child.py JOURNAL SECONDS MODULE:FUNCTION [ARG...]

The function yields records, which go to the journal at once, so that a crash loses none.
"""

import faulthandler
import importlib
import json
import sys

from cases.context import has_own_context
from cases.digest import digest, is_finite


def record_of(item):
    """A program yields (label, value) pairs. Anything else is a record already."""
    if isinstance(item, dict):
        return item
    label, value = item
    assert is_finite(value), f"{label} holds NaN or infinity, which would compare equal"
    return {"label": label, "digest": digest(value)}


def main(path, seconds, target, *arguments):
    faulthandler.enable()
    faulthandler.dump_traceback_later(float(seconds), exit=True)
    module, function = target.split(":")
    with open(path, "a", buffering=1) as journal:
        for item in getattr(importlib.import_module(module), function)(*arguments):
            print(json.dumps(record_of(item)), file=journal)
        print(json.dumps({"own_context": has_own_context()}), file=journal)


if __name__ == "__main__":
    main(*sys.argv[1:])
