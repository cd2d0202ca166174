"""Undo under random work and random kills.

CODEHAMR_TEST_ROUNDS sets the rounds of each test and CODEHAMR_TEST_SEED the first round's seed. A failure names its
seed, which one round replays. `-s` shows the counts.
"""

import collections
import os
import random
import subprocess
import sys
import time

import codehamr
from churn import KINDS, discard, random_command, random_project, random_steps
from project import GIVE_UP, LAUNCH
from seat import Seat
from server import bash
from trees import contents, kept, tree

FIRST_SEED = int(os.environ.get("CODEHAMR_TEST_SEED", 0))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("CODEHAMR_TEST_ROUNDS", 6)))
SMALL_PROJECT_FILES = codehamr.SMALL_PROJECT_FILES

# The program kills itself just before the Nth time that a turn or an undo opens, changes or starts anything.
MORTAL = """
import os, sys, codehamr
method, fuse, codehamr.SMALL_PROJECT_FILES = sys.argv.pop(1), int(sys.argv.pop(1)), int(sys.argv.pop(1))
original = getattr(codehamr.Agent, method)

def burn(event, arguments):
    global fuse
    is_import = event == "open" and str(arguments[0]).endswith((".py", ".pyc")) and arguments[1] == "r"
    if event in EVENTS and not is_import:
        fuse -= 1
        if fuse == 0:
            os.kill(os.getpid(), 9)

def lit(*arguments):
    sys.addaudithook(burn)
    return original(*arguments)

EVENTS = "open os.rename os.remove os.rmdir os.mkdir os.chmod os.symlink subprocess.Popen".split()
setattr(codehamr.Agent, method, lit)
"""


def rounds(tmp_path, server, monkeypatch):
    """Projects of each kind, small and large. They are made in batches and left to age, as the program reads a file
    that is under two seconds old again at every scan, and then never needs git's copy."""
    for start in range(0, len(SEEDS), 60):
        batch = [(seed, random.Random(seed)) for seed in SEEDS[start : start + 60]]
        base = tmp_path.resolve()
        projects = [random_project(rng, base / str(seed), server, KINDS[seed % 3]) for seed, rng in batch]
        time.sleep(2)
        for (seed, rng), project in zip(batch, projects):
            monkeypatch.setattr(codehamr, "SMALL_PROJECT_FILES", 0 if seed % 2 else SMALL_PROJECT_FILES)
            yield seed, rng, project
            discard(project)


def one_by_one(steps):
    return lambda _: next(steps, GIVE_UP)


def is_killed(project, method, fuse, line, *flags):
    launch = LAUNCH.replace("import codehamr;", f"exec({MORTAL!r});")
    command = [sys.executable, "-c", launch, method, str(fuse), str(codehamr.SMALL_PROJECT_FILES), "--yolo", *flags]
    options = {"cwd": project.dir, "env": project.env | {"TMPDIR": str(project.base)}, "timeout": 120}
    ended = subprocess.run(command, input=f"{line}\n".encode(), capture_output=True, **options)
    assert ended.returncode in (0, -9), ended
    return ended.returncode == -9


def undo_in_a_new_run(project):
    has_session = any((project.dir / ".codehamr").glob("sessions/*.jsonl"))
    return Seat(project, *["--resume"] * has_session).undo()


def without_drafts(files):
    return {(name, data) for name, data in files if not name.endswith(".codehamr-tmp")}


def test_undo_gives_back_the_same_bytes_and_modes(tmp_path, server, monkeypatch):
    counts = collections.Counter()
    for seed, rng, project in rounds(tmp_path, server, monkeypatch):
        seat, trees, turns = Seat(project), [], 0
        while turns < 4 or trees:
            before = tree(project.dir)
            if turns and rng.random() < 0.25:
                seat = Seat(project, "--resume")
                counts["resumes"] += 1
            if turns < 4 and (not trees or rng.random() < 0.75):
                server.script(one_by_one(random_steps(rng, project, rng.randint(1, 4))))
                shown = seat.enter("Go on.")
                assert "may not be able" not in shown, f"seed {seed}\n{shown}"
                trees += [before] * (tree(project.dir) != before)
                turns += 1
                counts["turns"] += 1
            else:
                earlier = contents(project.dir)
                shown = seat.undo()
                assert tree(project.dir) == trees.pop(), f"seed {seed}\n{shown}"
                assert earlier <= contents(project.dir) | kept(shown), f"seed {seed}\n{shown}"
                counts["undos"] += 1
        server.requests.clear()
        server.hits.clear()
    print(dict(counts))


def test_a_kill_during_a_turn_loses_nothing(tmp_path, server, monkeypatch):
    counts = collections.Counter()
    for seed, rng, project in rounds(tmp_path, server, monkeypatch):
        before = contents(project.dir)

        def steps(rng=rng, project=project):
            yield from random_steps(rng, project, rng.randint(1, 4))
            counts["in a command"] += 1
            yield bash(f"{random_command(rng, project)}; kill -9 $PPID")

        server.script(one_by_one(steps()))
        assert is_killed(project, "turn", rng.randint(1, 250), "Go on."), f"seed {seed}"
        left = without_drafts(contents(project.dir))
        shown = undo_in_a_new_run(project)
        assert before | left <= contents(project.dir) | kept(shown), f"seed {seed}\n{shown}"
        counts["kills"] += 1
        counts["with files at stake"] += not before <= left
    print(dict(counts))


def test_a_kill_during_an_undo_loses_nothing_and_the_next_undo_finishes(tmp_path, server, monkeypatch):
    counts = collections.Counter()
    for seed, rng, project in rounds(tmp_path, server, monkeypatch):
        before = tree(project.dir)
        server.script(one_by_one(random_steps(rng, project, 5)))
        Seat(project).enter("Go on.")
        after = contents(project.dir)
        changed = {name for name, _ in after ^ {(name, data) for name, (_, data) in before.items()}}
        counts["kills"] += is_killed(project, "undo", rng.randint(1, 8 + 8 * len(changed)), "/undo", "--resume")
        counts["half undone"] += contents(project.dir) != after and tree(project.dir) != before
        shown = undo_in_a_new_run(project)
        assert without_drafts(tree(project.dir).items()) == set(before.items()), f"seed {seed}\n{shown}"
        unnamed = set().union(*map(contents, project.home.glob("undo/undone/*/replaced")))
        replaced = kept(shown) if "Undone" in shown else unnamed  # the first undo had finished
        assert after <= contents(project.dir) | replaced, f"seed {seed}\n{shown}"
    print(dict(counts))
