"""What is asked of the server before a prompt is sent: the probe and the warm-up."""

import json
import threading

import pytest

from project import ANSWER
from screen import ENTER, Screen, ctrl, held, posted, prompts
from server import Reply

KEY = "sk-shop-0123456789"


def test_a_keyless_profile_is_only_asked_for_its_models(project, server):
    with Screen(project) as screen:
        screen.until(lambda: server.hits)
        screen.enter("/help")
        screen.see("Ctrl+D")
        screen.quit()
    assert [(hit.method, hit.path) for hit in server.hits] == [("GET", "/v1/models")]


def test_a_keyed_profile_gets_one_tiny_request_and_no_warm_up(project, server):
    project.configure(key=KEY)
    with Screen(project) as screen:
        screen.until(lambda: server.hits)
        screen.turn("go")
    probe, real = posted(server)
    assert server.hits[0].headers["Authorization"] == f"Bearer {KEY}"
    assert probe["max_output_tokens"] <= 16 and len(server.hits[0].body) < 300
    assert prompts(real) == ["go"]


@pytest.mark.parametrize("key", ["", KEY], ids=["keyless", "keyed"])
def test_a_probe_that_hangs_does_not_hold_up_the_user(project, server, key):
    project.configure(key=key)
    server.pages["/v1/models"] = server.pages["/v1/responses"] = Reply([], hold=threading.Event())
    with Screen(project) as screen:
        screen.enter("/cost")
        screen.see("tokens in")
        screen.quit()


def test_each_prompt_warms_a_keyless_server_once_with_the_real_prefix(project, server):
    project.put("AGENTS.md", "Prices are in cents.")
    with Screen(project) as screen:
        for number in (1, 2, 3):
            screen.type("unsent")
            screen.until(lambda number=number: len(posted(server)) == 2 * number - 1)
            screen.send(ctrl("u"))
            screen.turn(f"prompt {number}")
        screen.quit()
    requests = posted(server)
    assert len(requests) == 6
    for warm, real in zip(requests[::2], requests[1::2]):
        assert warm["max_output_tokens"] <= 16 and "unsent" not in json.dumps(warm)
        assert "Prices are in cents." in warm["instructions"]
        assert all(warm[field] == real[field] for field in ("model", "instructions", "tools"))
        assert warm["input"][:-1] == real["input"][:-1]


def test_a_draft_typed_during_a_turn_warms_once_that_turn_has_ended(project, server):
    reply, release = held()
    with Screen(project, reply, flags="first", ready="reading the prompt") as screen:
        screen.type("second")
        screen.until(lambda: server.requests)
        assert len(posted(server)) == 1
        release.set()
        screen.until(lambda: len(posted(server)) == 2)
    assert "Late answer." in json.dumps(posted(server)[1])


def test_the_warm_up_after_resume_holds_the_conversation(project, server):
    project.run(ANSWER, prompt="earlier")
    with Screen(project, flags="--resume") as screen:
        screen.type("n")
        screen.until(lambda: len(posted(server)) == 2)
        screen.send(ENTER)
        screen.see_verdict(2)
    _, warm, real = posted(server)
    assert (warm["instructions"], warm["input"][:2]) == (real["instructions"], real["input"][:2])


def test_a_prompt_sent_while_the_warm_up_loads_the_model_says_so(project, server):
    server.pages["/api/ps"] = {"models": []}
    server.pages["/api/generate"] = Reply([b"{}"], hold=threading.Event())
    with Screen(project) as screen:
        screen.type("go")
        screen.until(lambda: "/api/generate" in [hit.path for hit in server.hits])
        screen.send(ENTER)
        screen.see("loading the model")
