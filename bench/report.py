"""Medians, Markdown on stdout, progress on stderr."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path
from statistics import median

from . import ROOT


def progress(text):
    print(f"bench: {text}", file=sys.stderr, flush=True)


def summarise(samples):
    """The median of each figure; a yes needs a yes every time."""
    return {key: middle([sample[key] for sample in samples]) for key in samples[0]}


def middle(values):
    if values[0] is None:  # the figure does not apply to this program
        return None
    return all(values) if isinstance(values[0], bool) else median(values)


def show(value):
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"
    return "" if value is None else " ".join(str(value).split()).replace("|", "\\|")


def verdict(holds):
    return "yes" if holds else "**no**"


def line(*cells):
    print(f"| {' | '.join(map(show, cells))} |", flush=True)


def heading(*cells):
    print()
    line(*cells)
    print("|" + "---|" * len(cells))


def machine():
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / (1 << 30)
    git = ["git", "-C", str(ROOT), "describe", "--always", "--dirty"]
    commit = subprocess.run(git, capture_output=True, text=True, check=False).stdout.strip()
    return (
        f"{processor[1] if processor else 'Unknown processor'}, {len(os.sched_getaffinity(0))} cores, "
        f"{memory:.0f} GiB, Linux {platform.release().split('-')[0]} {platform.machine()}, "
        f"load {os.getloadavg()[0]:.1f} at the start. codehamr {commit}, Python {platform.python_version()}."
    )
