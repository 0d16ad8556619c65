"""Writes the table of driver calls in docs/driver-calls.md from the API table, or checks it."""

import argparse
import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs/driver-calls.md"
MARKER = "<!-- tools/lint/driver_table.py writes the rest of this page. -->\n"


def table() -> str:
    source = (ROOT / "clientlib/cuda/base/api_table.inc").read_text()
    rows: dict[tuple[str, str], dict[str, None]] = {}
    family = ""
    for kind, name in re.findall(r'^(FAMILY|SERVED|REFUSED)\("?([^"]*?)(?:"\)|, \d)', source, re.M):
        if kind == "FAMILY":
            family = name
        else:
            rows.setdefault((family, kind.lower()), {})[name.split("_")[0]] = None
    lines = ["", "| family | status | calls |", "| --- | --- | --- |"]
    for (title, status), names in rows.items():
        lines.append(f"| {title} | {status} | {', '.join(f'`{name}`' for name in names)} |")
    return "\n".join(lines) + "\n"


def main() -> int:
    example = "Example: python3 tools/lint/driver_table.py --write"
    parser = argparse.ArgumentParser(description=__doc__, epilog=example)
    parser.add_argument("--write", action="store_true", help="rewrite the page")
    page = PAGE.read_text()
    wanted = page[: page.index(MARKER)] + MARKER + table()
    if parser.parse_args().write:
        PAGE.write_text(wanted)
    elif page != wanted:
        print("docs/driver-calls.md is out of date; run tools/check format", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
