"""The state in which the terminal is left: by quitting, a signal, Ctrl+Z or a crash."""

import os
import re
import signal
import sys

import pytest

from project import ANSWER, LAUNCH, SCRIPT
from screen import ENTER, LEFT, Screen, ctrl, held
from server import bash

EXITS = {
    "ctrl d": (lambda screen: screen.send(ctrl("d")), 0),
    "ctrl c twice": (lambda screen: screen.send(ctrl("c"), ctrl("c")), 0),
    "sigterm": (lambda screen: os.kill(screen.pid, signal.SIGTERM), 143),
    "sighup": (lambda screen: os.kill(screen.pid, signal.SIGHUP), 129),
}


@pytest.mark.parametrize("busy", [False, True], ids=["idle", "busy"])
@pytest.mark.parametrize("way", EXITS)
def test_the_terminal_is_restored_on_exit(project, way, busy):
    leave, status = EXITS[way]
    os.mkfifo(project.base / "alive")
    alive = os.open(project.base / "alive", os.O_RDONLY | os.O_NONBLOCK)
    command = bash("exec 3>../alive; echo $((6 * 7)) up; sleep 60")
    with open(alive, "rb", buffering=0) as pipe, Screen(project, command, flags="--yolo") as screen:
        assert screen.modes != screen.first_modes
        if busy:
            screen.enter("go")
            screen.see("42 up")
        leave(screen)
        assert screen.see_exit() == status
        screen.assert_restored()
        screen.see_row(r"^\[exit \d+]\n?\Z")
        assert "% of" not in screen.text
        screen.until(lambda: pipe.read(1) == b"", "the command end")


def test_a_background_job_is_named_at_exit_with_its_pid(project):
    with Screen(project, bash("sleep 60 & echo $! >../pid"), ANSWER, flags="--yolo") as screen:
        screen.turn("go")
        pid = int((project.base / "pid").read_text())
        try:
            assert re.search(rf"Still running.*\(pid {pid}\)", screen.quit())
        finally:
            os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize("way", ["ctrl z", "sigtstp"])
def test_suspending_restores_the_terminal_and_resuming_brings_back_the_draft(project, way):
    with Screen(project) as screen:
        screen.type("draft")
        for stops in (1, 2):
            screen.send(ctrl("z")) if way == "ctrl z" else os.killpg(screen.pid, signal.SIGTSTP)
            screen.until(lambda stops=stops: screen.text.count("[stopped]") == stops)
            screen.assert_restored()
            screen.send("fg\n")
            screen.see_draft("draft|")
        screen.send(LEFT, "-")
        screen.see_draft("draf-|t")
        assert screen.text.count("draf") == 1


def test_a_turn_goes_on_after_ctrl_z(project, server):
    reply, release = held()
    with Screen(project, reply) as screen:
        screen.enter("go")
        screen.until(lambda: server.requests)
        screen.send(ctrl("z"))
        screen.see("[stopped]")
        release.set()
        screen.send("fg\n")
        assert screen.see_verdict() == "unchanged"
        assert screen.quit().count("Late answer.") == 1


# Once the file `later` appears, the clock is an hour ahead.
CLOCK = """
import os, time
real = time.monotonic
time.monotonic = lambda: real() + 3600 * os.path.exists("../later")
"""


def test_time_spent_suspended_is_no_timeout(project):
    """The command prints twice after the pause, so its timeout is looked at while it still runs."""
    gate = "until [ -e ../{} ]; do sleep 0.02; done"
    line = "; ".join(f"{gate.format(name)}; echo $((6 * 7)) {name}" for name in ("shop", "woken", "seen"))
    with Screen(project, bash(line), ANSWER, flags="--yolo", program=[sys.executable, "-c", CLOCK + LAUNCH]) as screen:
        screen.enter("go")
        screen.see("42 shop")
        screen.send(ctrl("z"))
        screen.see("[stopped]")
        (project.base / "later").touch()
        screen.send("fg\n")
        screen.see_draft("|")
        (project.base / "woken").touch()
        screen.until(lambda: "42 woken" in screen.live or screen.verdicts)
        (project.base / "seen").touch()
        screen.see_verdict()
    assert project.results[0].endswith("42 seen\n[exit status 0]")


# The function works until the file `break` appears.
BREAKER = """
import os, sys, {module}
real = {module}.{function}
def broken(*arguments, **options):
    if os.path.exists("../break"):
        raise RuntimeError("injected fault")
    return real(*arguments, **options)
{module}.{function} = broken
sys.path[0] = {folder!r}
import codehamr
codehamr.main()
"""


@pytest.mark.parametrize("name", ["json.dumps", "os.get_terminal_size", "select.select"])
def test_a_crash_restores_the_terminal_and_is_reported(project, name):
    """The first function fails in the agent, the second while drawing, and the third while waiting for keys."""
    module, function = name.split(".")
    launcher = BREAKER.format(module=module, function=function, folder=str(SCRIPT.parent))
    with Screen(project, program=[sys.executable, "-c", launcher]) as screen:
        screen.turn("first")
        screen.type("second")
        (project.base / "break").touch()
        screen.send(ENTER)
        status = screen.see_exit()
        screen.assert_restored()
        assert "injected fault" in screen.text
        assert status == 1
