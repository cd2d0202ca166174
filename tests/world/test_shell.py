"""The bash tool, and the claim that tracing changes nothing about a command."""

import os
import random
import re
import signal
import subprocess
import sys

import pytest

from project import ANSWER, GIVE_UP, wait_until
from server import bash, outputs, say

SEED = int(os.environ.get("CODEHAMR_TEST_SEED", 1))


def alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


def test_a_background_server_lives_on_while_it_prints(project):
    server = (
        "(for n in $(seq 3000); do seq 3000; test -e ../ask && touch ../answer; sleep 0.01; done) & echo $! > ../pid"
    )
    visit = "touch ../ask; until test -e ../answer; do sleep 0.01; done; kill $(cat ../pid); echo answered"
    project.run(bash(server), bash(visit, timeout=20), ANSWER)
    assert project.results[1] == "answered\n[exit status 0]"


@pytest.mark.parametrize("child", ["sleep 60", "timeout 60 sleep 60", "sh -c 'trap \"\" TERM; sleep 60'"])
def test_a_timeout_kills_the_children_and_keeps_the_output(project, child):
    project.run(bash(f"{child} & echo $!; wait", timeout=1), ANSWER)
    pid, status = project.results[0].split("\n")
    assert "timed out" in status
    wait_until(lambda: not alive(pid))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_kills_the_command_and_ends_in_a_verdict(project, number):
    process = project.start(bash("echo partial; sleep 60 & echo $! > ../a; mv ../a ../pid; wait"))
    wait_until((project.base / "pid").exists)
    process.send_signal(number)
    assert b'"status": "cancelled"' in process.communicate(timeout=30)[0].splitlines()[-1] and process.returncode == 130
    wait_until(lambda: not alive((project.base / "pid").read_text().strip()))
    project.run(ANSWER, flags="--resume -p")
    assert "partial" in project.results[0] and "interrupted" in project.results[0]


def test_nothing_waits_for_an_editor_a_pager_or_a_keyboard(project):
    project.env |= dict.fromkeys(("EDITOR", "VISUAL", "GIT_EDITOR", "PAGER", "GIT_PAGER"), "sleep 60;")
    project.sh("git config core.editor 'sleep 60;'")
    lines = ["git commit --allow-empty", "git -p log", "cat", "read -r word </dev/tty"]
    project.run(*(bash(line, timeout=30) for line in lines), ANSWER)
    assert [result.splitlines()[-1] for result in project.results] == [f"[exit status {n}]" for n in (1, 0, 0, 1)]


@pytest.mark.parametrize(
    "flood", ["yes | head -c 200000000", "head -c 120000 /dev/zero | tr '\\0' x", "head -c 900000 /dev/urandom"]
)
def test_output_is_bounded_and_the_cut_is_marked(project, flood):
    project.run(bash(f"echo opening; {flood}; echo; echo closing"), ANSWER)
    [result] = project.results
    assert result.startswith("opening\n") and result.endswith("closing\n[exit status 0]")
    assert "left out" in result and len(result) < 41_000


def test_escape_sequences_and_progress_bars_are_removed(project):
    project.run(bash(r"printf '\033[31mred\033[0m\033]0;title\007\r\n10%%\r99%%\n\0\a'"), ANSWER)
    assert project.results == ["red\n99%\n[exit status 0]"]


@pytest.mark.parametrize(
    "line",
    [
        "false | true; echo ${PIPESTATUS[@]} $?",
        "echo a b; echo $_; false; echo $?",
        "[[ abc =~ (b) ]]; echo ${BASH_REMATCH[1]} $# $0",
        "set -eu; f() { local answer=1; return 3; }; f || echo $?; false; echo never",
        "exec 3>&1 5>&1 9>/dev/null; echo a >&3; echo b >&5; (exit 4); echo $?",
        "printf 'a\\nb\\n' | while read x; do echo $x; done; read y <<< c; echo $y $REPLY",
        "set -x; echo traced",
        "for n in $(seq 30000); do :; done; echo $n",
        "echo $LINENO\nnosuchprogram",
        "echo (",
        "trap 'echo bye' EXIT; x=$(echo é; exit 2); echo $? $x; exit 7",
    ],
)
def test_a_traced_command_behaves_as_it_does_in_bash(project, line):
    plain = subprocess.run(["bash", "-c", line], env=project.env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    project.run(bash(line), ANSWER)
    assert project.results == [f"{plain.stdout.decode()}[exit status {plain.returncode}]"]


@pytest.mark.skipif(sys.platform != "linux", reason="the limit is Linux's")
def test_a_command_too_long_to_start_is_an_error_for_the_model(project):
    project.configure(context_size=1_000_000)
    project.run(bash("echo " + "x" * 200_000), GIVE_UP)
    assert project.results[0].startswith("Error:")


def shell_line(rng, depth):
    """A random line around two checks: `good` passes, and `bad` fails and leaves a mark."""
    if not depth:
        return rng.choice(["good", "good", "good", "bad", "true", "false", "echo a", "grep -q a /dev/null", "[[ a ]]"])
    shapes = ["{a}; {b}", "{a} && {b}", "{a} || {b}", "{a}\n{b}", "{s} | {p}", "{s} 2>&1 | cat | {p}", "( {a} )"]
    shapes += ["{{ {a}; }}", "( {a} ) | {p}", "{{ {a}; }} | {p}", "{s} | ( cat; {a} )", "! {s}", "x=$( {a} )"]
    shapes += [
        'echo "$( {a} )"',
        "if {a}; then {b}; fi",
        "for n in 1 2; do {a}; done",
        "for n in $(echo 1); do {a}; done",
    ]
    shapes += ["while {a}; do break; done", "case a in (a) {a};; esac", "sh -c '{s}; {p}'"]
    shapes += ["{{ sleep 0 & {a}; }}", "{s}"]
    parts = {"a": shell_line(rng, depth - 1), "b": shell_line(rng, depth - 1)}
    return rng.choice(shapes).format(**parts, s=shell_line(rng, 0), p=rng.choice(["cat", "good", "bad", "tail -1"]))


def test_a_generated_line_in_which_a_check_failed_is_never_a_receipt(project):
    rng, mark = random.Random(SEED), project.base / "failed"
    for name, body in (("good", "exit 0"), ("bad", f": > {mark}; exit 1")):
        project.put(f"../bin/{name}", f"#!/bin/sh\n{body}\n").chmod(0o755)
    project.env["PATH"] += f":{project.base / 'bin'}"
    lines = [
        f"good; {shell_line(rng, rng.randint(1, 3))}; true"
        for _ in range(int(os.environ.get("CODEHAMR_TEST_LINES", 150)))
    ]
    failed = []

    def reply(request):
        if request["input"][-1].get("role") == "user":
            mark.unlink(missing_ok=True)
            return bash(lines[len(failed)]) if "[codehamr]" not in request["input"][-1]["content"] else GIVE_UP
        failed.append(mark.exists())
        return say("Receipt: " + outputs(request)[-1].splitlines()[-1])

    said = project.run(reply, flags="--yolo", prompt="", typed="go\n" * len(lines)).out
    passed = [line.startswith(" ✓") for line in said.splitlines() if "VERIFIED" in line]
    assert len(passed) == len(lines) and any(passed) and any(failed)
    assert [line for line, good, bad in zip(lines, passed, failed) if good and bad] == []
    blind = re.compile(r"""(?s)sh -c|\$\(|[({] .*[({] """)  # shapes in which a status may be out of the tracer's sight
    honest = [line for line, good, bad in zip(lines, passed, failed) if not (good or bad or blind.search(line))]
    assert honest == []


def test_ctrl_c_during_the_scan_before_a_subshell_is_a_cancellation(project):
    project.put("../bin/git", "#!/bin/sh\ncase $* in *-cz) mkdir ../sent && kill -INT $PPID;; esac\n").chmod(0o755)
    project.env["PATH"] = f"{project.base / 'bin'}:{project.env['PATH']}"
    result = project.run(bash("(python3 shop.py)"), ANSWER)
    assert (result.code, result.verdict["status"]) == (130, "cancelled")
