"""Plays each recording of Ollama and llama-server to the program. Nothing here runs under --yolo."""

import json
from pathlib import Path

import pytest

from project import ANSWER
from server import Reply, flat, read, say, think

FOLDER = Path(__file__).parent.parent / "captures"


def recording(name):
    head, _, body = (FOLDER / f"{name}.http").read_bytes().partition(b"\n\n")
    status, *rows = head.decode().split("\n")
    headers = dict(row.split(": ", 1) for row in rows if row.startswith("Content-Type"))
    return Reply([body], int(status.split()[1]), headers)


def play(local, *steps):
    return local.run(*(recording(step) if isinstance(step, str) else step for step in steps), flags="--json -p")


def replies(result):
    return [event["text"] for event in result.events if event["type"] == "reply"]


ANSWERS = {  # how the text begins, and the tokens in and out
    "llama-text": ("The capital of France is Paris.", 19, 8),
    "llama-tool-followup": ('The "write_file" function', 530, 30),
    "llama-extra-fields": ("The number", 10, 2),
    "llama-reasoning-effort": ("The number", 10, 2),
    "llama-reasoning-with-content": ("hi", 23, 2),
    "llama-unknown-model": ("The capital", 19, 2),
    "ollama-text": ("The capital of France is Paris,", 19, 34),
    "ollama-tool-followup": ('The "write_file" function', 416, 42),
    "ollama-assistant-without-type": ("you are", 23, 2),
    "ollama-extra-fields": ("The key", 10, 2),
    "ollama-lone-surrogate": ("The Fib", 13, 2),
    "ollama-reasoning-encrypted-only": ("you are", 23, 2),
    "ollama-reasoning-with-content": ("you are", 23, 2),
}


@pytest.mark.parametrize("name", ANSWERS)
def test_an_answer_arrives_once_with_its_usage(local, name):
    start, *tokens = ANSWERS[name]
    result = play(local, name)
    [text] = replies(result)
    assert (result.code, text.find(start), text.count(start)) == (0, 0, 1)
    assert [result.verdict["input_tokens"], result.verdict["output_tokens"]] == tokens


TWO_READS = [("read_file", {"path": "a.txt"}), ("read_file", {"path": "b.txt"})]
CALLS = {
    "llama-tool-call": [("write_file", {"path": "hello.txt", "content": "hi"})],
    "llama-two-calls": TWO_READS,
    "llama-cut-mid-call": [("write_file", {})],
    "ollama-tool-call": [("write_file", {"path": "/home/user/hello.txt", "content": "hi"})],
    "ollama-two-calls": TWO_READS,
    "ollama-text-then-call": [("bash", {"command": "ls"})],
    "ollama-call-as-text": [("bash", {"command": "ls"})],
}


@pytest.mark.parametrize("name", CALLS)
def test_each_call_is_answered_and_sent_back_well_formed(local, server, name):
    play(local, name, say("Unverified: denied"))
    calls = [item for item in server.requests[1]["input"] if item["type"] == "function_call"]
    assert [(item["name"], json.loads(item["arguments"])) for item in calls] == CALLS[name]
    assert ("smaller pieces" in local.results[0]) == ("cut" in name)
    assert ("Sure, running it now." in flat(server.requests[1])) == ("text-then" in name)


LOST = ["llama-cut-before-call-name", "ollama-cut-before-call-name", "ollama-cut-mid-call", "ollama-undeclared-tool"]


@pytest.mark.parametrize("name", LOST)
def test_a_lost_call_is_not_taken_for_the_end(local, server, name):
    assert replies(play(local, name, ANSWER)) == ["It adds them."]
    assert "[codehamr]" in server.requests[1]["input"][-1]["content"]


def with_usage(name, **changes):
    """The recording, moved from its tiny limits to ones that the program's own prompt fits."""
    reply = recording(name)
    for key, (old, new) in changes.items():
        assert f'"{key}":{old}'.encode() in reply.pieces[0]
        reply.pieces = [reply.pieces[0].replace(f'"{key}":{old}'.encode(), f'"{key}":{new}'.encode())]
    return reply


CUT = {
    "llama-cut-text": {"output_tokens": (5, 100)},
    "ollama-cut-text": {"output_tokens": (5, 100)},
    "llama-context-full-while-generating": {"input_tokens": (493, 4096 - 19)},
    "ollama-context-full-while-generating": {"input_tokens": (493, 4096 - 19)},
}


@pytest.mark.parametrize("name", CUT)
def test_text_that_was_cut_but_says_completed_is_continued(local, server, name):
    local.configure(max_tokens=100)
    server.pages["/props"] = {"default_generation_settings": {"n_ctx": 4096}}
    [text] = replies(play(local, with_usage(name, **CUT[name]), say(" The end.")))
    assert text.startswith("Once upon a time")
    assert text.endswith(" The end.")


PASSING = ["llama-loading", "llama-bad-arguments", "llama-lone-surrogate", "ollama-runner-killed"]


@pytest.mark.parametrize("name", PASSING)
def test_a_passing_failure_is_retried_with_the_same_request(local, server, name):
    assert replies(play(local, name, ANSWER)) == ["It adds them."]
    assert server.requests[0] == server.requests[1]


REFUSALS = {
    "llama-assistant-without-type": "Cannot determine type",
    "ollama-bad-arguments": "failed to parse function call arguments",
    "ollama-no-tool-support": "can call tools",
    "ollama-reasoning-effort": "does not support thinking",
    "ollama-unknown-model": "ollama pull",
    "llama-overflow-history": "512",
    "llama-overflow-one-message": "512",
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_is_explained_and_not_sent_again(local, server, name):
    result = play(local, name)
    assert (result.code, len(server.requests)) == (1, 1)
    assert REFUSALS[name] in result.verdict["reason"]


REFUSED_REASONING = "llama-reasoning-encrypted-only"


def test_refused_reasoning_is_left_out_from_then_on(local, server):
    assert play(local, [think("hm"), read("shop.py")], REFUSED_REASONING, read("."), ANSWER).code == 0
    assert ["reasoning" in flat(request) for request in server.requests] == [False, True, False, False]


SILENT_CUTS = ["ollama-overflow-history", "ollama-overflow-one-message"]


@pytest.mark.parametrize("name", SILENT_CUTS)
def test_the_answer_to_a_silently_cut_prompt_is_not_used(local, name):
    local.put("long", "a line of plain words\n" * 1000)
    result = play(local, read("long"), name, ANSWER)
    assert replies(result) == ["It adds them."]
    assert "OLLAMA_CONTEXT_LENGTH" in result.err


LLAMA_PAGES = {"llama-models": "/v1/models", "llama-props": "/props"}
OLLAMA_PAGES = {
    "ollama-models": "/v1/models",
    "ollama-api-generate-load": "/api/generate",
    "ollama-api-show": "/api/show",
}
OLLAMA_STATES = ["ollama-api-ps-unloaded", "ollama-api-ps-loaded"]


def assert_window_is_512(local, server):
    local.configure(llm="smol135")
    result = play(local, ANSWER)
    assert (result.code, server.requests) == (1, [])
    assert "512" in result.verdict["reason"]


@pytest.mark.parametrize("name", LLAMA_PAGES)
def test_llama_servers_pages_give_the_served_window(local, server, name):
    server.pages[LLAMA_PAGES[name]] = recording(name)
    assert_window_is_512(local, server)


def test_ollamas_window_is_read_after_loading_the_model(local, server):
    server.pages |= {path: recording(name) for name, path in OLLAMA_PAGES.items()}
    server.pages["/api/ps"] = lambda _: recording(OLLAMA_STATES[any("generate" in hit.path for hit in server.hits)])
    assert_window_is_512(local, server)


def test_every_recording_has_a_case():
    cases = [ANSWERS, CALLS, LOST, CUT, PASSING, REFUSALS, [REFUSED_REASONING], SILENT_CUTS]
    named = [name for names in (*cases, LLAMA_PAGES, OLLAMA_PAGES, OLLAMA_STATES) for name in names]
    assert sorted(named) == sorted(path.stem for path in FOLDER.glob("*.http"))
