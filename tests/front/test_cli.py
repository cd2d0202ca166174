"""The command line: arguments, piped input, what goes to which stream, and the exit status."""

import os
import re
import select
import signal
import socket
import subprocess
import sys
import threading

import pytest

from project import ANSWER, CLAIM, FIX, GIVE_UP, GREEN, RUN_TEST, SCRIPT, Result, wait_until
from server import Reply, bash, read, refusal, say, write

VERDICT_FIELDS = "status reason check receipt red_green changed tests_changed still_red input_tokens output_tokens cost"


def test_version_needs_no_config_and_creates_none(project):
    project.sh("rm -r .codehamr")
    result = project.run(flags="--version", prompt="")
    assert result.code == 0
    assert re.fullmatch(r"codehamr \d+\.\d+\.\d+\n", result.out)
    assert not (project.dir / ".codehamr").exists()


def test_help_names_every_option(project):
    result = project.run(flags="-h", prompt="")
    options = "--print --json --check --model --resume --session --yolo --readonly --max-steps --update --version"
    assert result.code == 0
    assert [option for option in options.split() if option not in result.out] == []


@pytest.mark.parametrize(
    "flags",
    [
        "-p",
        "-p ' '",
        "-p --yolo --readonly hi",
        "-p --max-steps 0 hi",
        "-p --max-steps many hi",
        "-p --yol hi",
        "-p --resume --session x hi",
    ],
)
def test_wrong_usage_exits_2_with_one_line(project, server, flags):
    result = project.run(flags=flags, prompt="")
    assert (result.code, result.out, len(result.err.splitlines())) == (2, "", 1)
    assert not server.hits


@pytest.mark.parametrize("flags", ["--json hi", "--json -p", "--json -p --nonsense hi"])
def test_json_ends_in_a_verdict_even_after_wrong_usage(project, flags):
    result = project.run(flags=flags, prompt="")
    assert (result.code, result.verdict["status"]) == (2, "error")


@pytest.mark.parametrize(
    ("steps", "status", "code"),
    [
        ([FIX, RUN_TEST, CLAIM], "verified", 0),
        ([ANSWER], "unchanged", 0),
        ([write("README.md", "Shop\n"), ANSWER], "docs", 0),
        ([FIX, GIVE_UP], "unverified", 3),
        ([FIX, refusal(401, "no")], "error", 1),
    ],
)
def test_each_status_has_its_exit_code_and_a_whole_verdict(project, steps, status, code):
    result = project.run(*steps)
    assert (result.code, result.verdict["status"]) == (code, status)
    assert set(result.verdict) >= set(VERDICT_FIELDS.split())
    assert result.verdict["changed"] == ["shop.py"] * (FIX in steps) + ["README.md"] * (status == "docs")
    assert [event["type"] for event in result.events].count("verdict") == 1


def test_stdout_holds_the_final_reply_alone(project):
    result = project.run([say("Let me fix it."), FIX], RUN_TEST, CLAIM, flags="--yolo -p")
    assert result.out == f"Fixed.\nReceipt: {GREEN}\n"
    assert "shop.py" in result.err
    assert "verified" in result.err.lower()


def test_escape_sequences_reach_neither_stream(project):
    result = project.run(bash("echo '\x1b[2J'"), say("a\x1b]0;title\x07b"), flags="--yolo -p")
    assert result.code == 0
    assert not set(result.out + result.err) & {"\x1b", "\x07"}


def test_json_events_stay_on_one_line_each(project):
    text = "one\ntwo\u2028three\x85 größe"
    assert text in [event.get("text") for event in project.run(say(text)).events]


@pytest.mark.parametrize(
    ("prompt", "piped", "parts"),
    [
        ("Explain:", "a log\nof two lines\n", ["Explain:", "a log\nof two lines"]),
        ("", "only piped", ["only piped"]),
        ("", "\ufeffGröße 大小".encode(), ["Größe 大小"]),
        ("Explain:", b"caf\xe9 \x00 end", ["Explain:", "caf", "end"]),
        ("caf\udce9 in an argument", "", ["caf", "in an argument"]),
    ],
)
def test_piped_input_is_added_to_the_prompt(project, server, prompt, piped, parts):
    assert project.run(ANSWER, prompt=prompt, typed=piped).code == 0
    [item] = server.requests[0]["input"]
    assert re.fullmatch(".*".join(map(re.escape, parts)), item["content"].strip(), re.S)


def test_a_silent_stdin_is_named_on_stderr_and_still_read(project, server):
    with project.start(ANSWER, stdin=subprocess.PIPE) as process:
        assert select.select([process.stderr], [], [], 30)[0]
        notice = process.stderr.readline().decode()
        assert not server.hits
        out, err = process.communicate(b"late input", timeout=30)
    assert "waiting" in notice and "/dev/null" in notice and "waiting" not in err.decode()
    assert Result(process.returncode, out.decode(), "").verdict["status"] == "unchanged"
    assert server.requests[0]["input"][0]["content"].endswith("late input")


@pytest.mark.parametrize(
    ("flags", "prompt"), [("-p what is this", "what is this"), ("hi -p", "hi"), ("-p -- '--x fails'", "--x fails")]
)
def test_the_prompt_may_stand_anywhere(project, server, flags, prompt):
    assert project.run(ANSWER, flags=flags, prompt="").code == 0
    assert server.requests[0]["input"][0]["content"] == prompt


def test_the_step_limit_stops_a_turn_as_unverified(project, server):
    result = project.run(lambda request: read(f"file{len(request['input'])}"), flags="--json -p --max-steps 3")
    assert (result.code, len(server.requests)) == (3, 3)
    assert "3 steps" in result.verdict["reason"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_cancels_a_turn_that_waits_for_headers(project, server, number):
    never = threading.Event()
    with project.start(FIX, Reply([], hold=never), preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)) as process:
        wait_until(lambda: len(server.requests) == 2)
        process.send_signal(number)
        out, err = process.communicate(timeout=30)
    never.set()
    result = Result(process.returncode, out.decode(), err.decode())
    assert (result.code, result.verdict["status"], result.verdict["changed"]) == (130, "cancelled", ["shop.py"])


def assert_short_advice(result, *words):
    assert (result.code, result.out) == (1, ""), result
    assert 1 <= len(result.err.strip().splitlines()) <= 2, result
    assert [word for word in words if word not in result.err] == [], result


def test_no_server_says_how_to_start_one(project):
    with socket.socket() as deaf:  # bound, so that nobody else can listen there
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        project.configure(url=url)
        assert_short_advice(project.run(flags="-p"), url, "ollama serve", "host.docker.internal")


def test_a_wrong_key_names_the_profile(project):
    assert_short_advice(project.run(refusal(401, "Invalid credentials"), flags="-p"), "key", "local")


def test_a_missing_model_says_how_to_get_it_and_what_is_there(project):
    project.configure(llm="absent")
    result = project.run(refusal(404, "model 'absent' not found"), flags="-p")
    assert_short_advice(result, "ollama pull absent", "scripted")


def test_a_broken_config_gives_file_and_line(project):
    project.put(".codehamr/config.yaml", "active: local\nmodels:\n  local:\n    llm: a\n   url: b\n")
    assert_short_advice(project.run(flags="-p"), "config.yaml", "line 5")


@pytest.mark.parametrize("flags", [["-p"], []])
def test_missing_pyyaml_gives_the_cure(project, flags):
    command = [sys.executable, "-S", str(SCRIPT), *flags, "hi"]
    done = subprocess.run(command, cwd=project.dir, env=project.env, capture_output=True, text=True, input="")
    assert_short_advice(Result(done.returncode, done.stdout, done.stderr), "pip install PyYAML")


def test_an_ascii_locale_loses_no_text(project, server):
    project.env |= {"LANG": "C", "LC_ALL": "C"}
    result = project.run(say("Größe 大小"), flags="-p", prompt="Größe?")
    assert (result.code, result.out) == (0, "Größe 大小\n")
    assert server.requests[0]["input"][0]["content"] == "Größe?"


def test_a_closed_stdin_is_no_input(project):
    assert project.run(FIX, RUN_TEST, CLAIM, preexec_fn=lambda: os.close(0)).verdict["status"] == "verified"
