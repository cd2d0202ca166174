"""A command behaves as in plain bash, and its output comes back bounded and clean."""

import os
import re
import shutil
import subprocess

import pytest

import codehamr
from project import ANSWER
from server import bash


def run(line, room=9000):
    job = codehamr.Job(line, 60, room, lambda _: None)
    return codehamr.run_shell(job, codehamr.Places().project)


LINES = [
    "false | true; echo ${PIPESTATUS[@]} $?",
    "echo a b; echo $_; false; echo $?",
    "[[ abc =~ (b) ]]; echo ${BASH_REMATCH[1]} $# $0",
    "set -eu; f() { local answer=1; return 3; }; f || echo $?; false; echo never",
    "set -o pipefail; false | true",
    "set -u; unset PIPESTATUS; echo fine",
    "set -C; echo a > /dev/null; exit 5",
    "trap 'echo failed $?' ERR; false; (exit 3); false | true; echo end; false",
    "set -E; trap 'echo failed $LINENO' ERR\nf() { false; }\nf\ntrue",
    "f() { trap 'echo back' RETURN; echo in; }; f; echo out",
    "trap 'echo bye' EXIT; x=$(echo é; exit 2); echo $? $x; exit 7",
    "exec 2>/dev/null; sleep 30 & sleep 0.02; kill $!\nwait $!\necho $?",  # bash 3.2 may report it at any line
    "exec 3>&1 5>&1 9>/dev/null; echo a >&3; echo b >&5; (exit 4); echo $?",
    "exec >/dev/null 2>&1; echo a; exit 6",
    "exec sh -c 'echo replaced; exit 9'",
    "printf 'a\\nb\\n' | while read x; do echo $x; done; read y <<< c; echo $y $REPLY",
    "cat <<'END'\n$HOME\nEND\ncat <<END\nunfinished",
    "set -x; echo traced",
    "echo $LINENO\n\necho $LINENO\nnosuchprogram",
    "#!/bin/sh\n# a comment\necho after",
    "shopt -s extglob\necho +(shop).py",
    "echo() { printf 'mine\\n'; }; cd /; PATH=; IFS=x; echo; false",
    "yes | head -1; echo ${PIPESTATUS[0]}",
    "read line; echo $? $line; cat",
    "kill -TERM $$",
    "echo (",
    "",
]


@pytest.mark.parametrize("line", LINES)
def test_a_command_behaves_as_it_does_in_plain_bash(here, line):
    script = here.put("../plain", line).resolve()
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    plain = subprocess.run(["bash", script], **pipes, encoding="utf-8")
    status = plain.returncode if plain.returncode >= 0 else 128 - plain.returncode
    ran = run(line)
    assert (ran.output, ran.status) == (plain.stdout.replace(str(script), "bash"), status)


@pytest.mark.parametrize(
    ("line", "statuses"),
    [
        ("(exit 3) | cat | true", [3, 0, 0]),
        ("cd / && false | tail -1", [1, 0]),
        ("set -euC; false | true", [1, 0]),
        ("false | true; true", [0]),
        ("trap 'true' EXIT; false | (exit 2)", [2]),
    ],
)
def test_the_last_pipelines_statuses_are_known(here, line, statuses):
    assert run(line).pipe_statuses == statuses


def test_a_job_that_is_killed_at_once_costs_none_of_the_later_lines(here):
    """A child that is killed before it has dropped the shell's traps runs the one for EXIT."""
    rounds = "".join(f"sleep 0.01 & kill $!\nwait\necho round {number}\n" for number in range(40))
    assert re.findall(r"round (\d+)", run(rounds).output) == [str(number) for number in range(40)]


@pytest.mark.skipif(not shutil.which("pgrep"), reason="needs pgrep")
def test_pgrep_does_not_find_the_shell_itself(here):
    assert run(f"pgrep -f absent-{os.urandom(8).hex()}; echo $?").output == "1\n"


def test_each_command_gets_a_fresh_shell_in_the_project(here):
    run("cd /; export LEFT=over")
    assert run("pwd; echo ${LEFT-none}").output == f"{here.dir}\nnone\n"


def test_without_bash_sh_runs_the_command(here, monkeypatch):
    monkeypatch.setenv("PATH", str(here.dir))
    assert run("echo plain; exit 3")[:3] == ("plain\n", 3, [3])


def test_a_command_may_be_longer_than_an_argument_can(here):
    assert run(f"echo {'x' * 200_000} | wc -c").output.split() == ["200001"]


def test_the_commands_folder_is_private_and_removed(here):
    listing, name = run('ls -ld "${0%/*}"; echo "${0%/*}" | tr / :').output.splitlines()
    assert listing.startswith("drwx------")
    assert not os.path.exists(name.replace(":", "/"))


@pytest.mark.parametrize(
    "flood",
    ["yes | head -c 20000000", "head -c 120000 /dev/zero | tr '\\0' x", "head -c 900000 /dev/urandom"],
)
def test_output_is_bounded_and_the_cut_is_marked(here, flood):
    output = run(f"echo opening; {flood}; echo; echo closing", room=9000).output
    assert output.startswith("opening\n") and output.endswith("closing\n")
    assert "left out" in output and len(output) < 9100


def test_output_that_just_fits_is_whole(here):
    assert run("for n in 1 2 3; do printf $n%02999d 0; done").output == "".join(n + "0" * 2999 for n in "123")


def test_escape_sequences_and_progress_bars_are_removed(here):
    line = r"printf '\033[31mred\033[0m\033]0;title\007\r\n10%%\r99%%\n\0\a'"
    assert run(line).output == "red\n99%\n"


def test_nothing_waits_for_an_editor_a_pager_or_a_keyboard(project):
    project.env |= dict.fromkeys(("EDITOR", "VISUAL", "GIT_EDITOR", "PAGER", "GIT_PAGER"), "sleep 60;")
    project.sh("git config core.editor 'sleep 60;'")
    lines = ["git commit --allow-empty", "git -p log", "cat", "read -r word </dev/tty"]
    project.run([bash(line, timeout=30) for line in lines], ANSWER)
    statuses = [re.findall(r"\[exit status (\d+)", result) for result in project.results]
    assert statuses == [["1"], ["0"], ["0"], ["1"]]
