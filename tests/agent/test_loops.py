"""A model that brings nothing new is warned and then stopped; one that makes progress is left alone."""

import itertools

import pytest

from project import ANSWER, CLAIM, FIX, GIVE_UP, RUN_TEST
from server import Reply, bash, call, edit, flat, frame, frames, read, say, think, write

SENTENCE = "I will now look at the file again. "
STALLS = {
    "the same read": ([read("shop.py")], "repeating"),
    "the same failing command": ([bash("ls missing")], "repeating"),
    "the same missed edit": ([edit("shop.py", "absent", "x")], "repeating"),
    "the same write": ([write("new", "x")], "repeating"),
    "the same broken call": ([call("bash", raw="{")], "repeating"),
    "two calls in turn": ([read("shop.py"), read(".")], "repeating"),
    "one call spelt two ways": ([read("shop.py"), call("read_file", filename="shop.py")], "repeating"),
    "no output": ([[]], "empty"),
    "white space": ([say(" \n")], "empty"),
    "only thoughts that came as text": ([say("<think>\nThe answer is 12.\n</think>\n")], "empty"),
    "only reasoning": ([think("The answer is 12.")], "empty"),
    "stalls of different kinds": ([read("shop.py"), []], "stopped"),
    "always cut": ([Reply(frames(say("and so on"), output_tokens=99_999))], "cut-off"),
}


@pytest.mark.parametrize(("steps", "word"), STALLS.values(), ids=STALLS)
def test_a_stall_is_warned_of_and_then_stopped(project, server, steps, word):
    endless = itertools.cycle(steps)
    result = project.run(lambda _: next(endless))
    assert (result.code, result.verdict["status"]) == (3, "unverified")
    assert word in result.verdict["reason"]
    assert "[codehamr]" in flat(server.requests[3])
    assert len(server.requests) <= 10


def test_a_warned_model_can_still_finish(project):
    assert project.run(read("."), read("."), [], FIX, RUN_TEST, CLAIM).verdict["status"] == "verified"


def test_a_file_change_wipes_what_was_seen(project, server):
    steps = [step for number in range(8) for step in (write("notes", str(number)), bash("ls"))]
    project.run(*steps, GIVE_UP)
    assert len(server.requests) == 17
    assert "[codehamr]" not in flat(server.requests[-1])


def test_the_same_call_with_a_new_result_is_progress(project, server):
    assert project.run(*[bash("echo $$")] * 8, ANSWER).code == 0
    assert "[codehamr]" not in flat(server.requests[-1])


def test_a_shrink_wipes_what_was_seen(project):
    project.configure(context_size=4096)
    project.put("long", "a line of plain words\n" * 2000)
    pages = [read("long", offset=first) for first in range(1, 1500, 100)]
    project.run(read("shop.py"), *pages, read("shop.py"), ANSWER)
    assert project.results[-1].endswith("price + count")
    assert "already" not in project.results[-1]


def test_a_new_turn_starts_with_nothing_seen(project, server):
    project.run(read("."), ANSWER, read("."), ANSWER, flags="", typed="Look again.\n")
    assert len(server.requests) == 4
    assert "[codehamr]" not in flat(server.requests[-1])


def test_rare_repeats_in_a_long_turn_do_not_add_up(project):
    steps = [step for n in range(12) for step in (read(f"a{n}"), read(f"b{n}"), read(f"c{n}"), read("."))]
    assert project.run(*steps, ANSWER).code == 0


def test_a_model_that_announces_its_next_step_and_stops_is_nudged_on(project, server):
    result = project.run(FIX, say("Next I will run the tests."), RUN_TEST, CLAIM)
    assert result.verdict["status"] == "verified"
    assert "[codehamr]" in server.requests[2]["input"][-1]["content"]


def endless(kind):
    return Reply(itertools.repeat(frame({"type": f"response.{kind}.delta", "delta": SENTENCE})))


@pytest.mark.parametrize(
    "reply",
    [Reply(frames(say(SENTENCE * 250), output_tokens=2000)), endless("output_text"), endless("reasoning_text")],
    ids=["cut by the server", "endless text", "endless reasoning"],
)
def test_a_reply_that_repeats_itself_is_cut_and_kept_out_of_history(project, server, reply):
    project.configure(max_tokens=2000)
    result = project.run(reply, ANSWER, flags="-p")
    assert result.out.endswith("It adds them.\n")
    assert flat(server.requests[1]).count(SENTENCE) <= 4


def test_repetition_in_reasoning_is_kept_out_of_history(project, server):
    project.configure(max_tokens=2000)
    project.run(Reply(frames(think(SENTENCE * 250), say("So"), output_tokens=2000)), ANSWER)
    assert flat(server.requests[1]).count(SENTENCE) <= 4
