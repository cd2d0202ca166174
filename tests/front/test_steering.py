"""A prompt sent during a turn waits for the next one, unless a second Enter steers this one."""

import json
import re
import threading

import pytest

from project import ANSWER, GIVE_UP
from screen import ENTER, Screen, ctrl, held, prompts
from server import bash, outputs, read, refusal

HINT = "Enter again sends it now"


def test_queued_prompts_run_in_order_as_turns_of_their_own(project):
    reply, release = held()
    with Screen(project, reply, ANSWER) as screen:
        for line in ("first", "second", "/cost", "third"):
            screen.enter(line)
        screen.type("unsent")
        screen.see("queued: second", "queued: /cost", "queued: third")
        release.set()
        screen.see_verdict(3)
        screen.see_draft("unsent|")
        screen.see("tokens in")
    assert [prompts(request)[-1] for request in project.server.requests] == ["first", "second", "third"]


def steer(screen, text):
    screen.enter(text)
    screen.see(f"queued: {text}")
    screen.see_status(HINT)
    screen.send(ENTER)
    screen.until(lambda: f"steering: {text}" in screen.live and HINT not in screen.live)


def test_a_second_enter_sends_the_prompt_with_the_next_result(project, server):
    reply, release = held(read("shop.py"))
    with Screen(project, reply, read("test_shop.py"), ANSWER) as screen:
        screen.enter("first")
        screen.until(lambda: server.requests)
        steer(screen, "use cents")
        steer(screen, "and round up")
        screen.enter("afterwards")
        release.set()
        screen.see_verdict(2)
        left = screen.quit()
    assert re.search("price \\+ count.*use cents.*and round up", outputs(server.requests[1])[0], re.S)
    assert [prompts(request) for request in server.requests] == [["first"]] * 3 + [["first", "afterwards"]]
    assert json.dumps(server.requests[-1]).count("use cents") == left.count("use cents") == 1
    assert re.search("read shop.py.*> use cents.*read test_shop.py.*> afterwards", left, re.S)
    assert "steering" not in left


@pytest.mark.parametrize("earlier", [[], [read("shop.py")]], ids=["at once", "after a call"])
def test_steering_during_the_final_reply_keeps_the_turn_going(project, server, earlier):
    reply, release = held()
    with Screen(project, *earlier, reply, ANSWER) as screen:
        screen.enter("first")
        screen.until(lambda: len(server.requests) == len(earlier) + 1)
        steer(screen, "use cents")
        release.set()
        screen.see("It adds them.")
        screen.see_verdict()
        screen.quit()
        assert screen.verdicts == ["unchanged"]
    assert "use cents" in json.dumps(server.requests[-1]["input"][-1])


def test_steering_that_the_turn_did_not_live_to_take_is_the_next_prompt(project, server):
    failure = refusal(400, "no good")
    failure.hold = threading.Event()
    with Screen(project, failure, ANSWER) as screen:
        screen.enter("first")
        screen.until(lambda: server.requests)
        steer(screen, "use cents")
        screen.enter("afterwards")
        failure.hold.set()
        screen.see_verdict(3)
        assert screen.verdicts == ["ERROR", "unchanged", "unchanged"]
    assert [prompts(request)[-1] for request in server.requests] == ["first", "use cents", "afterwards"]


def test_cancelling_returns_the_steering_to_the_editor(project, server):
    with Screen(project, held()[0], ANSWER) as screen:
        screen.enter("first")
        screen.until(lambda: server.requests)
        steer(screen, "use cents")
        screen.send(ctrl("c"))
        assert screen.see_verdict() == "cancelled"
        screen.see_draft("use cents|")
        screen.send(ctrl("l"))
        screen.enter("other")
        screen.see("It adds them.")
    assert "use cents" not in json.dumps(server.requests)


def test_steering_at_a_question_goes_with_the_result_of_that_call(project):
    reply, release = held(bash("touch made"))
    with Screen(project, reply, GIVE_UP) as screen:
        screen.enter("first")
        screen.enter("use cents")
        release.set()
        screen.see_question("Run this?")
        screen.send(ENTER)
        screen.see("steering: use cents")
        screen.answer("Run this?", "n")
        screen.see_verdict()
    assert "use cents" in project.results[0] and not (project.dir / "made").exists()
