"""What undo adds to a whole headless turn: the same module in the same repository, with and without keeping files."""

import os
from collections import namedtuple
from statistics import median, quantiles

from server import bash

from . import report, scale, script
from .model import prose
from .programs import save
from .workspace import DONE, Workspace

SIZES = (10_000, 100_000)  # files
UNCOMMITTED_FILES = 20  # of the user's own work, which git could not restore
UNCOMMITTED_SIZE = 10_000  # characters in each
MOST_ADDED = 10  # per cent
PAIRS = 9

Turn = namedtuple("Turn", "label steps status")
Sample = namedtuple("Sample", "ms kept")
TURNS = [
    Turn("Edits with the tool, and checks", scale.CHECKED, "verified"),
    Turn("Edits with sed, and checks", [bash(f"sed -i s/old/new/ {script.SOURCE}"), *scale.CHECKED[1:]], "verified"),
    Turn("Ten ls calls", [*(bash(f"ls src/0/{number}") for number in range(10)), DONE], "unchanged"),
]


def work_as_the_user(space):
    """Changes tracked files and untracked ones, half and half. The text is new each time, so none is kept already."""
    for number in range(UNCOMMITTED_FILES // 2):
        for name in (f"{number}.py", f"draft_{number}.py"):
            save(space.project / "src/0/0" / name, prose(UNCOMMITTED_SIZE, os.urandom(8)))


def sample(space, turn, switch):
    space.env["BENCH_UNDO"] = switch
    work_as_the_user(space)
    before = space.disk(space.home)
    seconds = scale.turn_seconds(space, turn.steps, turn.status)
    return Sample(1000 * seconds, space.disk(space.home) - before)


def pairs(space, turn, count):
    """Samples with undo and without. They take turns to go first, after one run that is not counted."""
    sample(space, turn, "on")
    taken = {"on": [], "off": []}
    for number in range(count):
        for switch in sorted(taken, reverse=bool(number % 2)):
            taken[switch].append(sample(space, turn, switch))
    return taken["on"], taken["off"]


def row(space, files, turn, count):
    """Prints one line, and returns whether its target holds."""
    on, off = pairs(space, turn, count)
    without = median(each.ms for each in off)
    added = median(one.ms - other.ms for one, other in zip(on, off))
    kept = median(one.kept - other.kept for one, other in zip(on, off))
    low, _, high = quantiles(each.ms for each in off)
    if turn.status == "unchanged":
        target = "nothing kept, time within the spread"
        holds = kept <= 0 and added <= high - low
    else:
        target = f"≤ {MOST_ADDED}%"
        holds = 100 * added / without <= MOST_ADDED
    figures = (without, high - low, added, 100 * added / without, kept / 1024)
    report.line(turn.label, files, *figures, target, report.verdict(holds))
    return holds


def table(program, options):
    """True if every target holds. The spread is the interquartile range of the runs without undo."""
    columns = ("Without undo, ms", "Spread, ms", "Added, ms", "Added, %", "Kept, KiB")
    report.heading("Undo in a turn", "Files", *columns, "Target", "Holds")
    holds = []
    for files in SIZES:
        with Workspace(program) as space:
            scale.plant(space, files)
            holds += [row(space, files, turn, max(options.repeats or PAIRS, 2)) for turn in TURNS]
    return all(holds)
