"""How a command ends: timeouts, Ctrl+C, time to clean up, and the jobs that it leaves running."""

import os
import shutil
import signal
import subprocess
import time

import pytest

import codehamr
from codehamr import Stop
from project import ANSWER, wait_until
from server import bash

# A program that, like pre-commit, prints and takes a moment while it puts things back.
TIDY = """\
trap 'sleep 0.1; echo restoring; sleep 0.05; echo whole > restored; exit 1' INT
seq 60000  # more than the pipes hold, so every filter has started
echo partial; : > ready
while :; do sleep 0.02; done
"""


@pytest.fixture(autouse=True)
def interruptible():
    """In a background job SIGINT is ignored, and a command would inherit that."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


class Limit:
    """A time limit that has passed once the file `ready` exists."""

    def __lt__(self, seconds):
        return os.path.exists("ready") or seconds > 30


def stopped(line, how=Stop.TIMEOUT):
    def interrupt(_):
        if how is Stop.USER and os.path.exists("ready"):
            raise KeyboardInterrupt

    job = codehamr.Job(line, Limit() if how is Stop.TIMEOUT else 30, 9000, interrupt)
    ran = codehamr.run_shell(job, codehamr.Places().project)
    assert ran.stopped is how
    return ran


@pytest.mark.parametrize(
    ("line", "how"),
    [
        ("sh tidy", Stop.TIMEOUT),
        ("sh tidy; touch next", Stop.USER),
        ("sh tidy 2>&1 | tail -5 || touch next", Stop.USER),
        ("sh tidy | grep -v x | sort\ntouch next", Stop.TIMEOUT),
        ("for n in 1 2; do (sh tidy); touch next; done", Stop.USER),
    ],
)
def test_a_stopped_command_may_clean_up_and_the_line_goes_no_further(here, line, how):
    here.put("tidy", TIDY)
    ran = stopped(line, how)
    assert here.get("restored") == b"whole\n"
    assert not (here.dir / "next").exists()
    assert "|" in line or "partial\nrestoring\n" in ran.output


def test_a_stopped_command_keeps_what_a_filter_was_holding_back(here):
    here.put("tidy", TIDY)
    assert "partial" in stopped("sh tidy 2>&1 | tail -5").output


def test_a_command_that_ends_on_sigint_is_not_waited_for(here, monkeypatch):
    monkeypatch.setattr(codehamr, "CLEANUP_SECONDS", 3600)
    line = "sh -c ': > ready; n=0; while [ $n -lt 1000 ]; do sleep 0.02; n=$((n+1)); done; : > late' | cat"
    stopped(line)
    assert not (here.dir / "late").exists()


NO_TIMEOUT = pytest.mark.skipif(not shutil.which("timeout"), reason="needs timeout")


@pytest.mark.parametrize(
    "child",
    [
        "sleep 60",
        "sh -c 'trap \"\" INT TERM; sleep 60'",
        "set -m; (trap '' INT; sleep 60)",
        pytest.param("timeout 60 sleep 60", marks=NO_TIMEOUT),  # which leaves the process group
    ],
)
def test_what_outlasts_the_time_to_clean_up_is_killed(here, monkeypatch, child):
    assert codehamr.CLEANUP_SECONDS == 3
    monkeypatch.setattr(codehamr, "CLEANUP_SECONDS", 0.1)
    ran = stopped(f"{child} & echo $!; : > ready; wait")
    assert wait_until(lambda: not alive(int(ran.output.split()[0])))


def test_processes_are_found_without_proc_too(here, monkeypatch):
    exists = os.path.exists
    monkeypatch.setattr(os.path, "exists", lambda path: path != "/proc/self/stat" and exists(path))
    with subprocess.Popen(["sleep", "60"], start_new_session=True) as process:
        members = codehamr.members_of({process.pid})
        process.kill()
    assert members == {process.pid: "sleep"}


def test_a_timeout_is_seconds_and_over_3600_milliseconds():
    given = [0, -5, 1, 3600, 3601, 120_000, 10**12]
    assert [*map(codehamr.seconds_for, given)] == [120, 120, 1, 3600, 3.601, 120, 3600]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_lets_the_command_clean_up_and_ends_in_a_verdict(project, number):
    project.put("../tidy", TIDY)
    with project.start(bash("cd ..; sh tidy")) as process:
        wait_until((project.base / "ready").exists)
        process.send_signal(number)
        last = process.communicate(timeout=30)[0].splitlines()[-1]
    assert (b'"status": "cancelled"' in last, process.returncode) == (True, 130)
    assert project.get("../restored") == b"whole\n"
    if number == signal.SIGINT:
        project.run(ANSWER, flags="--resume -p")
        assert "partial" in project.results[0] and "interrupted" in project.results[0]


def test_a_second_ctrl_c_kills_at_once(project):
    slow = "trap 'sleep 0.15; : > cleaning; sleep 2.5; : > late' INT; echo $$ > ready"
    project.put("../slow", f"{slow}; while :; do sleep 0.02; done")
    with project.start(bash("cd ..; sh slow")) as process:
        for mark in ("ready", "cleaning"):
            wait_until((project.base / mark).exists)
            process.send_signal(signal.SIGINT)
        process.communicate(timeout=30)
    wait_until(lambda: not alive(int(project.get("../ready"))))
    assert (process.returncode, (project.base / "late").exists()) == (130, False)


def test_time_spent_suspended_is_no_timeout_and_other_time_is(project):
    waits = "cd ..; : > ready; until test -e woken; do sleep 0.01; done; echo finished"
    calls = [bash(waits, timeout=1), bash("echo partial; sleep 60", timeout=1)]
    with project.start(calls, ANSWER) as process:
        wait_until((project.base / "ready").exists)
        os.killpg(process.pid, signal.SIGSTOP)
        time.sleep(1.1)
        os.killpg(process.pid, signal.SIGCONT)
        time.sleep(0.05)  # so that the program reads its clock before the command ends
        project.put("../woken", "")
        process.communicate(timeout=30)
    assert project.results[0].startswith("finished\n[exit status 0")
    assert project.results[1].startswith("partial\n") and "timed out" in project.results[1]


def test_a_background_job_lives_on_while_it_prints_and_is_named_at_exit(project):
    job = "(for n in $(seq 3000); do seq 3000; test -e ../ask && break; sleep 0.01; done"
    job += "; seq 30000; : > ../answer; exec sleep 60) & echo $! > ../pid"
    visit = ": > ../ask; until test -e ../answer; do sleep 0.01; done; echo answered"
    result = project.run([bash(job), bash(visit, timeout=20), bash("true & wait")], ANSWER)
    pid = int(project.get("../pid"))
    assert alive(pid)
    os.kill(pid, signal.SIGKILL)
    assert project.results[1].startswith("answered\n[exit status 0")
    assert (f"(pid {pid})" in result.err, result.err.count("(pid ")) == (True, 1)
    assert result.verdict["status"] == "unchanged"
