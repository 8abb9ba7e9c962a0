"""Rows as text, Markdown and a chart."""

import math
import os
import platform
import re
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from html import escape
from importlib import metadata
from pathlib import Path

from benchmarks.measure import Row

HEADINGS = ("Work", "Ours", "Against", "Theirs", "Ratio", "Target", "Result")
_WIDTHS = (-66, 10, -28, 10, 14, 14, -7)
_UNITS = {
    "s": ((1, "s"), (1e-3, "ms"), (1e-6, "µs")),
    "B": ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")),
    "/s": ((1e6, "M/s"), (1e3, "k/s"), (1, "/s")),
}


def _number(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:,.0f}"


def _figure(value: float | None, unit: str) -> str:
    if value is None:
        return "-"
    size, name = next((each for each in _UNITS[unit] if value >= each[0]), _UNITS[unit][-1])
    return f"{_number(value / size)} {name}"


def _ratio(row: Row, advantage: float | None) -> str:
    """Worded as the row's target is."""
    if advantage is None:
        return "-"
    if row.within or (not row.better and advantage < 1):
        return f"{_number(1 / advantage)}x the cost"
    return f"{_number(advantage)}x as good"


def cells(row: Row) -> tuple[str, ...]:
    ours, theirs = _figure(row.ours, row.unit), _figure(row.theirs, row.unit)
    return (
        row.work,
        ours,
        row.against,
        theirs,
        _ratio(row, row.advantage),
        _ratio(row, row.needed),
        row.result,
    )


def line(texts: Sequence[str]) -> str:
    padded = (t.rjust(w) if w > 0 else t.ljust(-w) for t, w in zip(texts, _WIDTHS, strict=True))
    return "  ".join(padded).rstrip()


def setting() -> dict[str, str]:
    """The machine and the versions, as far as they can be found."""
    processor = platform.machine()
    with suppress(OSError):
        processor = (re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()) or [processor])[0]
    found = {"Machine": f"{processor}, {os.cpu_count()} cores", "Python": platform.python_version()}
    for package in ("numpy", "pytricia"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    for name, package in {"BIRD": "bird2", "StayRTR": "stayrtr", "RTRlib": "librtr-dev"}.items():
        with suppress(OSError, subprocess.CalledProcessError):
            query = ["dpkg-query", "--show", "--showformat=${source:Upstream-Version}", package]
            found[name] = subprocess.check_output(query, text=True, stderr=subprocess.DEVNULL)
    return found


def markdown(rows: Sequence[Row], about: dict[str, str]) -> str:
    rule = ["---:" if width > 0 else "---" for width in _WIDTHS]
    table = "".join(f"| {' | '.join(texts)} |\n" for texts in (HEADINGS, rule, *map(cells, rows)))
    return "".join(f"- {name}: {value}\n" for name, value in about.items()) + "\n" + table


def chart(rows: Sequence[Row]) -> str:
    """An SVG of how many times as good we are as each peer, on a log scale, with the targets."""
    peers = re.compile("BIRD|StayRTR|RTRlib|pytricia")
    bars = [(row, row.advantage) for row in rows if row.advantage and peers.search(row.against)]
    values = [1, 2, *(value for _, value in bars), *(row.needed or 1 for row, _ in bars)]
    least, most = math.floor(math.log2(min(values))), math.ceil(math.log2(max(values)))
    bottom = 44 + 36 * len(bars)

    def x(value: float) -> float:
        return round(420 + 350 * (math.log2(value) - least) / (most - least), 1)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 840 {bottom + 28}" role="img" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">',
        "<title>Times as fast, or as small, as each peer</title>",
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        '<text x="16" y="26" font-weight="bold">Times as fast, or as small, as the peer</text>',
        '<text x="824" y="26" text-anchor="end" fill="#59636e">black mark: target; orange: short</text>',
    ]
    for power in range(least, most + 1, (most - least) // 9 + 1):
        at = x(2**power)
        parts.append(f'<path d="M{at} 40V{bottom}" stroke="{"#d1d9e0" if power else "#59636e"}"/>')
        parts.append(f'<text x="{at}" y="{bottom + 16}" text-anchor="middle">{_number(2**power)}</text>')
    for number, (row, value) in enumerate(bars):
        y, (left, right) = 50 + 36 * number, sorted((x(1), x(value)))
        colour = "#e08a1e" if row.result == "short" else "#2f7ed8"
        work = escape(row.work.replace("`", ""))
        parts += [
            f'<text x="410" y="{y + 8}" text-anchor="end">{work}</text>',
            f'<text x="410" y="{y + 22}" text-anchor="end" font-size="11" fill="#59636e">'
            f"{_figure(row.ours, row.unit)}; {escape(row.against)}: {_figure(row.theirs, row.unit)}</text>",
            f'<rect x="{left}" y="{y}" width="{right - left:.1f}" height="20" fill="{colour}"/>',
            f'<text x="{max(right, x(row.needed or 1)) + 6}" y="{y + 15}">{_number(value)}</text>',
        ]
        if row.needed:
            parts.append(f'<path d="M{x(row.needed)} {y - 3}v26" stroke="#000" stroke-width="2"/>')
    return "\n".join([*parts, "</svg>\n"])
