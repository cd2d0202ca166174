"""The tables for codehamr alone: growth between two sizes ten times apart, undo, other windows, and the terminal."""

import math
from functools import partial
from itertools import chain, product

from . import Failure, interactive, prefill, report, scale, undo
from .workspace import Workspace

GROWTH = {
    "git": ("Receipt with git, 10,000 and 100,000 files", scale.receipt, 100_000),
    "plain": ("Receipt without git, 10,000 and 100,000 files", partial(scale.receipt, git=False), 100_000),
    "home": (
        "Receipt in a home folder, 10,000 and 100,000 files",
        partial(scale.receipt, git=False, at_home=True),
        100_000,
    ),
    "page": ("Reading a file of 100 MB and 1 GB", scale.pages, 1000),
    "edit": ("Changing a file of 0.5 and 5 MB", scale.edits, 5000),
    "resume": ("Resuming 500 and 5,000 steps", scale.resume, 5000),
    "full": ("A full window of 26k and 262k", scale.full_window, 262_144),
}
WINDOWS = [(4096, 120, 375), (4096, 120, 3000), (8192, 120, 750), (8192, 120, 3000), (1_000_000, 800, 12_000)]
ROWS = [*GROWTH, "undo", "windows", "terminal"]


def attempt(failures, case, *arguments):
    try:
        return case(*arguments)
    except Failure as failure:
        report.progress(failure)
        failures.append(failure)
        return {}


def labels(results):
    return dict.fromkeys(label for figures in results for label in figures)


def growth_cells(small, large):
    comparable = isinstance(small, float) and isinstance(large, float) and min(small, large) > 0
    return small, large, f"×{large / small:.1f}" if comparable else ""


def growth(programs, options, failures):
    columns = [(f"codehamr {program.name}: small", "Large", "Growth") for program in programs]
    report.heading("Case", *chain(*columns))
    for title, case, size in (GROWTH[word] for word in options.rows if word in GROWTH):
        small = [attempt(failures, case, program, size // 10, options) for program in programs]
        large = [attempt(failures, case, program, size, options) for program in programs]
        report.line(f"**{title}**", *[""] * 3 * len(programs))
        for label in labels(small + large) or ["all figures"]:
            pairs = [(one.get(label, "failed"), ten.get(label, "failed")) for one, ten in zip(small, large)]
            report.line(f"– {label}", *chain(*(growth_cells(*pair) for pair in pairs)))


def windows(programs, options, failures):
    def case(program, window, calls, size):
        with Workspace(program, window=window) as space:
            return prefill.measure(space, calls, (size, size), options.seed, ["--max-steps", str(2 * calls)])

    columns = {
        "ratio": "Prefill over the floor",
        "note": "Dearer note, tokens",
        "in use": "Mean in use, %",
        "fullest": "Fullest, %",
        "over": "Over the window",
        "whole": "Seen whole",
        "task kept": "Task kept",
    }
    report.heading("codehamr", "Window", "Steps", "Output, characters", *columns.values())
    for shape, program in product(WINDOWS, programs):
        figures = attempt(failures, case, program, *shape)
        report.line(program.name, *shape, *(figures.get(key, "failed") for key in columns))
        if figures and (figures["over"] or not figures["task kept"]):
            failures.append(shape)


def terminal(programs, options, failures):
    def measure(case, program):
        with Workspace(program) as space:
            return case(space, options)

    report.heading("In a terminal", *(f"codehamr {program.name}" for program in programs), "Target", "Holds")
    for case in interactive.CASES:
        results = [attempt(failures, measure, case, program) for program in programs]
        for label in labels(results) or [case.__name__]:
            cells = [figures.get(label, "failed") for figures in results]
            if limit := interactive.LIMITS.get(label):
                holds = all(figures.get(label, math.inf) <= limit for figures in results)
                report.line(label, *cells, f"≤ {limit}", report.verdict(holds))
                failures.extend([] if holds else [label])
            else:
                report.line(label, *cells, "", "")


def main(options, programs, switchable):
    """Print the tables. True if nothing failed: no measurement, no target, and no request by size or a lost task."""
    failures = []
    for words, table in ((GROWTH, growth), (["windows"], windows), (["terminal"], terminal)):
        if set(words) & set(options.rows):
            table(programs, options, failures)
    if "undo" in options.rows and not attempt(failures, undo.table, switchable, options):
        return False
    return not failures
