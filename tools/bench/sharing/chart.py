"""Draws the JSON of `ctxbroker-bench sharing` as an SVG chart, on stdout."""

import argparse
import json
import sys
from dataclasses import dataclass
from html import escape
from pathlib import Path

from cases import BROKER, MPS, MPS_LIMITED, OWN
from messages import Json
from targets import NotMeasured, Results

CASES = {
    "idle:8": "8 idle workers",
    "mlp:7": "7 MLP trainers",
    "infer:7": "7 ResNet-18 servers",
    "gpt:4": "4 transformer trainers",
}
MODES = {
    OWN: ("own contexts", "#a3abb5"),
    MPS: ("MPS", "#e0a030"),
    MPS_LIMITED: ("MPS, thread limit", "#b07ac0"),
    BROKER: ("ctxbroker", "#1f6feb"),
}
WIDTH, MARGIN, TOP = 800, 16, 56
MEMORY_LEFT, SPEED_LEFT, LONGEST_BAR = 180, 495, 240
BAR_HEIGHT, BAR_PITCH, CASE_GAP = 13, 16, 14
# It brings its own ground, as a page's theme need not be the one that the browser reports.
STYLE = (
    "text{font:13px system-ui,sans-serif;fill:#1f2328}.head{font-weight:600}"
    ".small{font-size:11px}.ground{fill:#fff}"
    "@media(prefers-color-scheme:dark){text{fill:#e6edf3}.ground{fill:#0d1117}}"
)


@dataclass(frozen=True)
class Row:
    case: str
    mib: dict[str, float]  # By mode.
    steps_per_second: dict[str, float]


def rows_of(report: Json) -> list[Row]:
    results = Results(report["results"])
    rows = [Row(case, {}, {}) for case in CASES]
    for row in rows:
        for mode in MODES:
            try:
                row.mib[mode] = results.overhead_mib(row.case, mode)
                row.steps_per_second[mode] = results.rate(row.case, mode)
            except NotMeasured:
                continue
    return [row for row in rows if row.mib]


def text(x: float, y: float, words: str, style: str = "") -> str:
    kind = f' class="{style}"' if style else ""
    return f'<text x="{x:.0f}" y="{y:.0f}"{kind}>{escape(words)}</text>'


def box(x: float, y: float, width: float, mode: str) -> str:
    size = f'width="{max(width, 1):.1f}" height="{BAR_HEIGHT}"'
    return f'<rect x="{x:.0f}" y="{y:.0f}" {size} rx="2" fill="{MODES[mode][1]}"/>'


def bar(x: float, y: float, value: float, longest: float, mode: str) -> str:
    width = max(value, 0) / (longest or 1) * LONGEST_BAR
    label = f"{value:.1f}" if 0 < value < 100 else f"{value:,.0f}"
    return box(x, y, width, mode) + text(x + width + 5, y + BAR_HEIGHT - 2, label, "small")


def draw(report: Json) -> str:
    rows = rows_of(report)
    if not rows:
        raise ValueError(f"it has no result for any of {', '.join(CASES)}")
    parts = [
        text(MEMORY_LEFT, 26, "GPU memory outside tensors, MiB", "head"),
        text(MEMORY_LEFT, 42, "less is better", "small"),
        text(SPEED_LEFT, 26, "Steps a second, all workers", "head"),
        text(SPEED_LEFT, 42, "more is better; each job has its own scale", "small"),
    ]
    most_mib = max(mib for row in rows for mib in row.mib.values())
    y = TOP
    for row in rows:
        parts.append(text(MARGIN, y + len(row.mib) * BAR_PITCH / 2 + 3, CASES[row.case]))
        for mode, mib in row.mib.items():
            parts.append(bar(MEMORY_LEFT, y, mib, most_mib, mode))
            if mode in (rates := row.steps_per_second):
                parts.append(bar(SPEED_LEFT, y, rates[mode], max(rates.values()), mode))
            y += BAR_PITCH
        y += CASE_GAP

    x = MEMORY_LEFT
    for mode, (name, _) in MODES.items():
        if any(mode in row.mib for row in rows):
            parts.append(box(x, y, BAR_HEIGHT, mode) + text(x + 18, y + 11, name))
            x += 45 + 7 * len(name)
    machine = f"{report['device']}, PyTorch {report['pytorch']}, {report['cores']} CPU cores"
    parts.append(text(MEMORY_LEFT, y + 34, machine, "small"))
    height = y + 48
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
            f'viewBox="0 0 {WIDTH} {height}" role="img">',
            "<title>GPU memory and throughput of PyTorch workers that share a GPU</title>",
            f"<style>{STYLE}</style>",
            f'<rect class="ground" width="{WIDTH}" height="{height}" rx="6"/>',
            *parts,
            "</svg>",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path, help="a file from --json or --output")
    path = parser.parse_args().report
    try:
        print(draw(json.loads(path.read_text())))
    except (OSError, ValueError) as error:
        sys.exit(f"chart.py: cannot draw {path}: {error}")
    except (LookupError, TypeError):
        sys.exit(f"chart.py: {path} is not a report of `ctxbroker-bench sharing`")


if __name__ == "__main__":
    main()
