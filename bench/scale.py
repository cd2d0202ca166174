"""Large repositories, files and sessions. Each case takes a size and returns its figures by label."""

import json
import random
import time
from statistics import median

from server import bash, edit, read, say, write

from . import Failure, prefill, script
from .model import last_output, serialise
from .processes import MIB
from .programs import save
from .terminal import Terminal
from .workspace import DONE, TASK, Workspace

HOME_FOLDERS = (".cache/app", ".local/share/app", "Documents", "code/site/node_modules", "code/site/src")
CHECKED = [edit(script.SOURCE, "old", "new"), bash(script.TEST), script.RECEIPT]


def require(condition, complaint):
    if not condition:
        raise Failure(complaint)


def turn_seconds(space, steps, status):
    save(space.project / script.SOURCE, script.FAULTY)
    run = space.run(*steps, options=["--json"])
    verdict = json.loads(run.stdout.splitlines()[-1])
    require(verdict["status"] == status, f"expected {status}, got {verdict}")
    return run.ended - run.started


def plant(space, files):
    folders = HOME_FOLDERS if space.at_home else ("src",)
    script.plant_test(space)
    for number in range(files):
        folder = f"{folders[number // 20 % len(folders)]}/{number // 1000}/{number // 20}"
        save(space.project / folder / f"{number}.py", f"value = {number}\n")
    if space.git:
        time.sleep(1.1)  # git reads again any file that is as young as its index
        space.sh(
            "git add -A && git -c gc.auto=0 -c user.name=Bench -c user.email=bench@example.invalid commit -qm Start"
        )


def receipt(program, files, options, **place):
    """What the files add to a whole headless turn, against the same turn in a project without them."""
    looks = [bash(f"head -c {number + 1} {script.SOURCE}") for number in range(10)]
    turns = {
        "turn that edits and checks, added ms": (CHECKED, "verified"),
        "the same after 10 other commands, added ms": (looks + CHECKED, "verified"),
        "turn that runs no tool, added ms": ([DONE], "unchanged"),
    }
    with Workspace(program, **place) as empty, Workspace(program, **place) as full:
        plant(empty, 0)
        plant(full, files)
        return {
            label: 1000 * median(turn_seconds(full, *turn) - turn_seconds(empty, *turn) for _ in range(options.samples))
            for label, turn in turns.items()
        }


def pages(program, megabytes, options):
    figures, lines = {}, megabytes * 10_000
    with Workspace(program, git=False) as space:
        with open(space.project / "big.log", "w") as file:
            for _ in range(megabytes):
                file.write(("x" * 99 + "\n") * 10_000)
            file.write("the last line\n")
        for label, offset, expected in (("first", 1, "x" * 99), ("last", lines - 10, "the last line")):
            steps = [read("big.log", offset=offset), DONE]
            figures[f"{label} page, ms"] = 1000 * median(first_gap(space, steps) for _ in range(options.samples))
            require(expected in last_output(space.server.last_request), f"the {label} page was not returned")
        figures["peak memory, MiB"] = space.run(*steps, memory=True).memory / MIB
    return figures


def first_gap(space, steps):
    space.run(*steps)
    return space.server.gaps()[0]


def function(number, factor=2):
    body = f"    if row is None:\n        return None\n    total = row[{number}] * {factor}\n    return total\n"
    return f"def handle_{number}(row):\n{body}\n"


def shown_after(space, calls):
    """Milliseconds in a terminal, where diffs are drawn, from the last call to the next reply on the screen."""
    space.server.script(*calls, say("Finished here.\nUnverified: there is no check."))
    with Terminal(space, "--yolo", TASK) as terminal:
        shown = terminal.wait("Finished here", timeout=60)
    return 1000 * (shown - space.server.answered[len(calls) - 1])


def edits(program, kilobytes, options):
    count = kilobytes * 1000 // len(function(10_000))
    last = count - 1
    chance = random.Random(options.seed)
    parts = [function(number) for number in range(count)]
    whole = "".join(parts)
    # No reply can hold megabytes, and only lines that the model knows may be replaced: it rewrites a file of its own.
    few = parts[::20]
    draft = write("big.py", "".join(few))
    rewritten = "".join(function(number, 3 if chance.random() < 0.3 else 2) for number in range(0, count, 20))
    shuffled = "".join(chance.sample(few, len(few)))
    edited = "".join([*parts[:-1], function(last, 3)])
    cases = {
        "edit, ms": (whole, [edit("big.py", function(last), function(last, 3))], edited),
        "miss, ms": (whole, [edit("big.py", function(last, 4), "pass")], whole),
        "rewrite of a file a twentieth the size, ms": (None, [draft, write("big.py", rewritten)], rewritten),
        "the same in another order, ms": (None, [draft, write("big.py", shuffled)], shuffled),
    }

    def milliseconds(before, calls, after):
        file.unlink(missing_ok=True)
        if before:
            save(file, before)
        taken = shown_after(space, calls)
        require(after is None or file.read_text() == after, "the file does not hold what it should")
        return taken

    def typical(*case):
        return median(milliseconds(*case) for _ in range(options.samples))

    with Workspace(program) as space:
        file = space.project / "big.py"
        figures = {label: typical(*case) for label, case in cases.items()}
        figures["write over the file unread, ms"] = typical(whole, [draft], None)
        figures["that write is refused"] = file.read_text() == whole
    return figures


def resume(program, steps, options):
    def to_request():
        run = space.run(DONE, options=["--resume"])
        return space.server.arrived[0] - run.started

    def to_echo():
        with Terminal(space, "--resume") as terminal:
            return terminal.first_echo()

    with Workspace(program) as space:
        # As llama-server does. Steps this small count so few tokens here that they could pass for a silent cut.
        space.server.pages["/v1/models"]["data"][0]["meta"] = {"n_ctx": space.window}
        calls = [bash(f"echo step-{number}") for number in range(steps)]
        space.run(*calls, DONE, options=["--max-steps", str(steps + 1)], timeout=600)
        last, step = serialise(space.server.last_request), median(space.server.gaps()[-100:])
        return {
            "step, last 100 of the session, ms": 1000 * step,
            "start to first request, ms": 1000 * median(to_request() for _ in range(options.samples)),
            "request extends the one before the exit": serialise(space.server.last_request).startswith(last),
            "start to key echo, ms": 1000 * median(to_echo() for _ in range(options.samples)),
            "peak memory, MiB": space.run(DONE, options=["--resume"], memory=True).memory / MIB,
        }


def full_window(program, window, options):
    texts = script.outputs(window * 5 // 3900, (3000, 3000), options.seed)  # a window and a quarter, with the thoughts
    with Workspace(program, window=window) as space:
        turn = script.looking(space, texts)
        ledger = prefill.Ledger(turn)
        space.run(*turn.steps, observer=ledger, options=["--max-steps", "10000"])
        gaps = [gap for _, gap in sorted(zip(ledger.sizes[1:], space.server.gaps()))]
    return {"step, the 10 fullest, ms": 1000 * median(gaps[-10:]), "slowest step, ms": 1000 * max(gaps)}
