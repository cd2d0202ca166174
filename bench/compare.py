"""The rows that are measured beside the peers, and their targets. Runs are interleaved and figures are medians."""

import contextlib
from collections import namedtuple
from functools import partial
from statistics import median

from server import Reply

from . import Failure, followup, prefill, report, shell
from .interactive import RATE, paced
from .model import deltas, serialise
from .processes import MIB
from .terminal import Terminal
from .workspace import DONE, TASK, Workspace

SMALL = {"window": 32768}


def prefill_cost(calls, space, options):
    return prefill.measure(space, calls, options.size, options.seed)


def prompt_size(space, _):
    space.run(DONE)
    return {"tokens": (len(serialise(space.server.last_request)) - len(TASK)) / 4}


def echoes(space, options):
    return [*(space.program.shell(f"echo {options.seed}-{number}") for number in range(100)), DONE]


def step_time(space, options):
    run = space.run(*echoes(space, options))
    if f"{options.seed}-99" not in serialise(space.server.last_request).rpartition("tool:")[2]:
        raise Failure(f"{space.program.name} did not run the commands")
    return {"ms": 1000 * median(space.server.gaps()[-10:]), "cpu": run.cpu}


def peak_memory(space, options):
    return {"MiB": space.run(*echoes(space, options), memory=True).memory / MIB}


def start_up(space, _):
    run = space.run(DONE)
    return {"ms": 1000 * (space.server.arrived[0] - run.started)}


def key_echo(space, _):
    with Terminal(space) as terminal:
        seconds = terminal.first_echo()
    with Terminal(space, typed="qzxj") as terminal:
        terminal.first_echo()
        terminal.pause(0.1)
        return {"ms": 1000 * seconds, "kept": "qzxj" in terminal.screen()}


def stream_cpu(pace, space, _):
    short, long = (space.run(Reply(pace(deltas(count, " The end.")))) for count in (1, 20_000))
    if "The end." not in long.stdout:
        raise Failure(f"{space.program.name} did not print the whole answer")
    return {"s": long.cpu - short.cpu}


def flood(space, _):
    before, drained = space.disk(), space.root / "drained"
    run = space.run(space.program.shell("yes | head -c 1G && touch ../drained"), DONE, memory=True)
    if not drained.exists():
        raise Failure(f"{space.program.name} did not read the output to its end")
    drained.unlink()
    left = (space.disk() - before) / MIB
    for path in (space.root / "tmp").rglob("*"):  # or the repeats would add up to gigabytes
        if path.is_file() and path.stat().st_size > 100 * MIB:
            path.unlink()
    return {"s": space.server.gaps()[0], "MiB": run.memory / MIB, "disk": left}


# A target is its wording, the peer to divide by (if any), and a test of that ratio (or else of the figure itself).
Target = namedtuple("Target", "text peer test")
Row = namedtuple("Row", "measure repeats workspace lines")
YES, NONE, UNSET = Target("yes", None, bool), Target("0", None, lambda count: not count), Target("", None, None)


def share(limit, peer):
    return Target(f"≤ {limit:.2f} of {peer}", peer, lambda ratio: ratio <= limit)


def at_most(limit):
    return Target(f"≤ {limit:.2f}", None, lambda figure: figure <= limit)


def prefill_row(calls):
    lines = [
        ("ratio", f"Prefill over the floor, {calls} steps in 32k (pi tuned)", at_most(1.15)),
        ("tokens", "– tokens prefilled", UNSET),
        ("floor", "– floor, tokens", UNSET),
        ("note", "– the dearer of two notes, tokens", Target("< 1,000", None, lambda tokens: tokens < 1000)),
        ("in use", "– mean window in use, %", UNSET),
        ("over", "– requests over the window", NONE),
        ("whole", "– results seen whole", UNSET),
        ("thoughts", "– thoughts sent back", UNSET),
        ("task kept", "– task in every request", YES),
        ("summary", "– summary tokens generated", NONE),
    ]
    return Row(partial(prefill_cost, calls), 1, {**SMALL, "tuned": True}, lines)


ROWS = {
    "prefill-50": prefill_row(50),
    "prefill-120": prefill_row(120),
    "second": Row(
        followup.measure,
        1,
        {},
        [
            ("resumed", f"A second prompt after {followup.CALLS} steps, headless: tokens to read", UNSET),
            ("entered", "– typed in a terminal: tokens to read after Enter", UNSET),
            ("typing", "– and read while the user types", UNSET),
        ],
    ),
    "prompt": Row(prompt_size, 1, SMALL, [("tokens", "System prompt and tool schemas, tokens", share(1 / 2, "pi"))]),
    "step": Row(
        step_time,
        5,
        {},
        [("ms", "Time per step, last 10 of 100, ms", share(1 / 2, "pi")), ("cpu", "– CPU for the whole run, s", UNSET)],
    ),
    "memory": Row(peak_memory, 3, {}, [("MiB", "Peak memory over 100 steps, MiB", share(1 / 4, "pi"))]),
    "start": Row(start_up, 11, {}, [("ms", "Start to first request, ms", share(1, "Codex"))]),
    "echo": Row(
        key_echo,
        7,
        {},
        [("ms", "Start to key echo, ms", share(1 / 4, "pi")), ("kept", "– keys typed earlier are kept", YES)],
    ),
    "stream": Row(partial(stream_cpu, iter), 5, {}, [("s", "CPU for a 20,000-delta stream, s", share(1, "Codex"))]),
    "paced": Row(
        partial(stream_cpu, paced), 3, {}, [("s", f"CPU for that stream at {RATE:,} a second, s", share(1, "Codex"))]
    ),
    "shell": Row(
        shell.measure,
        9,
        {},
        [
            ("builtins", "A bash loop of 200,000 rounds, over plain bash", at_most(1.1)),
            ("plain builtins", "– plain bash, ms", UNSET),
            ("processes", "A bash loop that starts 1,000 processes, over plain bash", at_most(1.1)),
            ("plain processes", "– plain bash, ms", UNSET),
        ],
    ),
    "flood": Row(
        flood,
        3,
        {},
        [
            ("s", "1 GB of command output, s", share(1, "Codex")),
            ("MiB", "– peak memory, MiB", share(1 / 3, "Codex")),
            ("disk", "– left on disk, MiB", Target("< 1", None, lambda x: x < 1)),
        ],
    ),
}


def measure(row, programs, options):
    """Figures by program name. A program that fails is left out, with the cause on stderr."""
    spaces, samples = {}, {program.name: [] for program in programs}
    with contextlib.ExitStack() as stack:
        for program in programs * (options.repeats if options.repeats and row.repeats > 1 else row.repeats):
            name = program.name
            try:
                if name in samples:
                    spaces[name] = spaces.get(name) or stack.enter_context(Workspace(program, **row.workspace))
                    samples[name].append(row.measure(spaces[name], options))
            except Failure as failure:
                report.progress(failure)
                del samples[name]
    return {name: report.summarise(taken) for name, taken in samples.items()}


def judge(figures, form, key, target):
    """The ratio to the target's peer and whether the target holds; None for what can't be said."""
    if form not in figures:
        return None, False
    if not target.test or figures[form][key] is None or (target.peer and target.peer not in figures):
        return None, None
    ratio = figures[form][key] / figures[target.peer][key] if target.peer else None
    return ratio, target.test(ratio if target.peer else figures[form][key])


def main(options, forms, others):
    """Print the table. True if no form missed a target and every program could be measured."""
    names, good = [program.name for program in forms + others], True
    report.heading(
        "Metric", *(f"codehamr {form.name}" for form in forms), *names[len(forms) :], "Ratio", "Target", "Holds"
    )
    for word in options.rows:
        figures = measure(ROWS[word], forms + others, options)
        good &= len(figures) == len(names)
        for key, label, target in ROWS[word].lines:
            ratios, holds = zip(*(judge(figures, form.name, key, target) for form in forms))
            good &= False not in holds
            cells = [figures[name][key] if name in figures else "failed" for name in names]
            report.line(label, *cells, each(ratios), target.text, each(holds).replace("no", "**no**"))
    return good


def each(values):
    return " / ".join(report.show(value) for value in values if value is not None)
