"""A model that brings nothing new is warned and then stopped; one that makes progress is left alone."""

import itertools

import pytest

from project import ANSWER, CLAIM, FIX, GIVE_UP, RUN_TEST
from server import Reply, bash, call, delta, edit, flat, frames, read, say, think, write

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


def has_note(request):
    return "[codehamr]" in str(request["input"])


@pytest.mark.parametrize(("steps", "word"), STALLS.values(), ids=STALLS)
def test_a_stall_is_warned_of_and_then_stopped(local, server, steps, word):
    endless = itertools.cycle(steps)
    result = local.run(lambda _: next(endless))
    assert (result.code, result.verdict["status"]) == (3, "unverified")
    assert word in result.verdict["reason"]
    assert has_note(server.requests[3])
    assert len(server.requests) <= 10


def test_a_warned_model_can_still_finish(local):
    assert local.run(read("."), read("."), [], FIX, RUN_TEST, CLAIM).verdict["status"] == "verified"


def test_a_file_change_wipes_what_was_seen(local, server):
    steps = [step for number in range(8) for step in (write("notes", str(number)), bash("ls"))]
    local.run(*steps, GIVE_UP)
    assert len(server.requests) == 17
    assert not has_note(server.requests[-1])


def test_the_same_call_with_a_new_result_is_progress(local, server):
    assert local.run(*[bash("echo $$")] * 8, ANSWER).code == 0
    assert not has_note(server.requests[-1])


def test_a_shrink_wipes_what_was_seen(local):
    local.configure(context_size=4096)
    local.put("long", "a line of plain words\n" * 2000)
    pages = [read("long", offset=first) for first in range(1, 1500, 100)]
    local.run(read("shop.py"), *pages, read("shop.py"), ANSWER)
    assert local.results[-1].endswith("price + count")
    assert "already" not in local.results[-1]


def test_a_new_turn_starts_with_nothing_seen(local, server):
    local.talk(read("."), ANSWER, read("."), ANSWER, prompts=["Look.", "Look again."])
    assert len(server.requests) == 4
    assert not has_note(server.requests[-1])


def test_rare_repeats_in_a_long_turn_do_not_add_up(local):
    steps = [step for n in range(12) for step in (read(f"a{n}"), read(f"b{n}"), read(f"c{n}"), read("."))]
    assert local.run(*steps, ANSWER).code == 0


def endless(kind):
    return Reply(itertools.repeat(delta(SENTENCE, kind)))


@pytest.mark.parametrize(
    "reply",
    [Reply(frames(say(SENTENCE * 250), output_tokens=2000)), endless("output_text"), endless("reasoning_text")],
    ids=["cut by the server", "endless text", "endless reasoning"],
)
def test_a_reply_that_repeats_itself_is_cut_and_kept_out_of_history(local, server, reply):
    local.configure(max_tokens=2000)
    result = local.run(reply, ANSWER, flags="-p")
    assert result.out.endswith("It adds them.\n")
    assert flat(server.requests[1]).count(SENTENCE) <= 4


def test_repetition_in_reasoning_is_kept_out_of_history(local, server):
    local.configure(max_tokens=2000)
    local.run(Reply(frames(think(SENTENCE * 250), say("So"), output_tokens=2000)), ANSWER)
    assert flat(server.requests[1]).count(SENTENCE) <= 4
