"""The tables for codehamr alone: growth between two sizes ten times apart, other windows, and the terminal."""

from functools import partial

from . import Failure, interactive, prefill, report, scale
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
ROWS = [*GROWTH, "windows", "terminal"]


def attempt(failures, case, *arguments):
    try:
        return case(*arguments)
    except Failure as failure:
        report.progress(failure)
        failures.append(failure)
        return {}


def growth(program, options, failures):
    report.heading(f"codehamr {program.name}", "Small", "Large", "Growth")
    for title, case, size in (GROWTH[word] for word in options.rows if word in GROWTH):
        small, large = (attempt(failures, case, program, each, options) for each in (size // 10, size))
        report.line(f"**{title}**", *("" if figures else "failed" for figures in (small, large)), "")
        for label in small or large:
            one, ten = small.get(label), large.get(label)
            comparable = isinstance(one, float) and isinstance(ten, float) and min(one, ten) > 0
            report.line(f"– {label}", one, ten, f"×{ten / one:.1f}" if comparable else "")


def windows(program, options, failures):
    def case(window, rounds, size):
        with Workspace(program, window=window) as space:
            texts = prefill.outputs(rounds, (size, size), options.seed)
            return prefill.measure(space, texts, ["--max-steps", str(rounds + 1)])

    columns = {
        "ratio": "Prefill over the floor",
        "in use": "Mean in use, %",
        "fullest": "Fullest, %",
        "over": "Over the window",
        "whole": "Seen whole",
        "task kept": "Task kept",
    }
    report.heading("Window", "Steps", "Output, characters", *columns.values())
    for shape in WINDOWS:
        figures = attempt(failures, case, *shape)
        report.line(*shape, *(figures.get(key, "failed") for key in columns))
        if figures and (figures["over"] or not figures["task kept"]):
            failures.append(shape)


def terminal(program, options, failures):
    report.heading("In a terminal", f"codehamr {program.name}")
    with Workspace(program) as space:
        for case in interactive.CASES:
            for label, value in (attempt(failures, case, space, options) or {case.__name__: "failed"}).items():
                report.line(label, value)


def main(options, program):
    """Print the tables. True if every figure could be measured and no request overran its window or lost the task."""
    failures = []
    for words, table in ((GROWTH, growth), (["windows"], windows), (["terminal"], terminal)):
        if set(words) & set(options.rows):
            table(program, options, failures)
    return not failures
