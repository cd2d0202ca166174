"""How long a silent server is waited for, and that Ctrl+C ends the wait in every phase of a request."""

import json
import signal
import threading
import time

import pytest

import codehamr
from project import ANSWER, FIX, GIVE_UP, Result, wait_until
from server import Reply, bash, delta, flat, frames, refusal, write

CREATED, *REST = frames(ANSWER)
THOUGHT = delta("hm", "reasoning_text")
LONGER = 0.35  # seconds; more than the short bound in these tests


@pytest.fixture
def never():
    """An event that comes only when the test is over."""
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def short_bound(monkeypatch):
    monkeypatch.setattr(codehamr, "STREAM_PATIENCE", 0.1)


def test_the_bounds_are_an_hour_and_five_minutes(local):
    assert (local.agent().server.patience, codehamr.STREAM_PATIENCE) == (3600, 300)


@pytest.mark.usefixtures("short_bound")
@pytest.mark.parametrize("opening", [[], [CREATED]], ids=["nothing", "vllm's early event"])
def test_the_long_bound_holds_until_the_first_delta(local, server, opening):
    assert local.run(Reply([*opening, LONGER, b"".join(REST)])).code == 0
    assert len(server.requests) == 1


@pytest.mark.usefixtures("short_bound")
def test_on_ollama_the_long_bound_holds_while_a_call_is_written(local, server):
    server.be_ollama()
    result = local.run(Reply([THOUGHT, LONGER, *frames(write("made", "x"))]), GIVE_UP)
    assert (result.verdict["changed"], len(server.requests)) == (["made"], 2)


@pytest.mark.usefixtures("short_bound")
def test_silence_after_a_delta_is_a_dropped_stream_and_nothing_of_it_runs(local, server, never):
    stalled = Reply([b"".join(frames(write("made", "x"))[:-1]), never])
    result = local.run(stalled, ANSWER)
    assert (result.code, result.verdict["changed"]) == (0, [])
    assert ["silent" in event["text"] for event in result.events if event["type"] == "retry"] == [True]


@pytest.mark.parametrize("phase", ["no headers", "an early event", "ollama after a delta"])
def test_silence_past_the_long_bound_ends_the_turn_and_names_the_setting(local, server, never, phase):
    local.env["CODEHAMR_IDLE_TIMEOUT"] = "200ms"
    if "ollama" in phase:
        server.be_ollama()
    pieces = [THOUGHT if "ollama" in phase else CREATED, never]
    result = local.run(Reply(pieces, hold=never if phase == "no headers" else None))
    assert result.code == 1
    assert "CODEHAMR_IDLE_TIMEOUT" in result.verdict["reason"]
    assert len(server.requests) <= 1


def test_keep_alive_lines_reset_the_idle_timeout(local, server):
    local.env["CODEHAMR_IDLE_TIMEOUT"] = "0.6"
    assert local.run(Reply([b": alive\n\n", 0.03] * 30 + frames(ANSWER))).code == 0


def test_no_alarm_outlives_a_request(local):
    local.run(refusal(500, "busy"), refusal(400, "no"))
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)


def finished(process):
    try:
        out, err = process.communicate(timeout=30)
    finally:
        process.kill()
    return Result(process.returncode, out.decode(), err.decode())


def test_time_spent_suspended_does_not_count(project, server):
    project.env["CODEHAMR_IDLE_TIMEOUT"] = "1"
    ready = threading.Event()
    with project.start(Reply(frames(ANSWER), hold=ready)) as process:
        wait_until(lambda: server.requests)
        process.send_signal(signal.SIGSTOP)
        time.sleep(1.1)
        ready.set()
        process.send_signal(signal.SIGCONT)
        result = finished(process)
    assert (result.code, len(server.requests)) == (0, 1)


PHASES = {  # the page that is slow, and its answer
    "the model list": ("/v1/models", lambda never: Reply([], hold=never)),
    "ollama's loading": ("/api/generate", lambda never: Reply([], hold=never)),
    "llama-server's loading": ("/v1/responses", lambda _: refusal(503, "Loading model")),
    "before the headers": ("/v1/responses", lambda never: Reply([], hold=never)),
    "before the first delta": ("/v1/responses", lambda never: Reply([CREATED, never])),
    "before a call's response ends": ("/v1/responses", lambda never: Reply([*frames(FIX)[:-1], never])),
    "in the body of an error": ("/v1/responses", lambda never: Reply([b"{", never], 500)),
    "before a retry": ("/v1/responses", lambda _: refusal(429, "busy", {"Retry-After": "100"})),
}


@pytest.mark.parametrize(("path", "answer"), PHASES.values(), ids=PHASES)
def test_ctrl_c_cancels_in_every_phase_and_the_session_goes_on(local, server, never, path, answer):
    server.pages |= {"/api/ps": {"models": []}, path: answer(never)}
    with local.start() as process:
        wait_until(lambda: any(hit.path == path for hit in server.hits))
        time.sleep(0.05)  # for the answer to get as far as it will
        process.send_signal(signal.SIGINT)
        result = finished(process)
    assert (result.code, result.verdict["status"], result.verdict["changed"]) == (130, "cancelled", [])
    del server.pages[path]
    if path == "/v1/responses":
        assert local.run(ANSWER, flags="-p --resume", prompt="Go on.").code == 0
        assert "Fix total()." in flat(server.requests[-1])


def reminders(server):
    return [json.loads(hit.body) for hit in list(server.hits) if hit.path == "/api/generate"]


def test_ollama_is_kept_loaded_while_the_user_is_asked(local, server, monkeypatch):
    monkeypatch.setattr(codehamr, "KEEP_LOADED_SECONDS", 0.02)
    server.be_ollama()
    agent = local.agent(FIX, GIVE_UP, ask=lambda _: wait_until(lambda: reminders(server)) and "y")
    assert agent.turn("Fix it.").changed == ["shop.py"]
    assert reminders(server)[0] == {"model": "scripted"}


@pytest.mark.parametrize("whose", ["the model's", "pinned", "the user's"])
def test_ollama_is_kept_loaded_while_a_command_runs(local, server, monkeypatch, whose):
    monkeypatch.setattr(codehamr, "KEEP_LOADED_SECONDS", 0.02)
    server.be_ollama()
    server.pages["/api/generate"] = lambda _: {"done": bool(local.put("../reminded", ""))}
    waiting = "for _ in $(seq 500); do [ -e ../reminded ] && break; sleep 0.02; done"
    steps = {"the model's": [bash(waiting)], "pinned": [FIX]}.get(whose, [])
    agent = local.agent(*steps, ANSWER, check=waiting * (whose == "pinned"))
    agent.turn("Go.")
    if whose == "the user's":
        agent.run_users_command(waiting, was_typed=True)
    assert reminders(server)
