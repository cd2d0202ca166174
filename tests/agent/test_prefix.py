"""What chat templates need: each request keeps the rendered prefix of the last, and user and assistant alternate."""

import json

import pytest

import codehamr
from project import ANSWER, CLAIM, FIX, GIVE_UP, RUN_TEST
from server import alternates, bash, capped, flat, objection, outputs, read, refusal, rendered, say, think

NO = refusal(400, "no")


def thoughtful(*calls):
    return [think("Let me see."), *calls]


def keeps_prefix(old, new, render=rendered):
    """All before the old request's last item is as it was, and that item has at most grown."""
    return render(new).startswith(render(old).removesuffix('"}'))


def user_messages(request):
    return [item["content"] for item in request["input"] if item.get("role") == "user"]


def once(*texts):
    """Steering that the user sends during the first step."""
    waiting = [list(texts)]
    return lambda: waiting.pop() if waiting else []


NOTED = {
    "a rejection": [thoughtful(say("Done."))],
    "three rejections": [thoughtful(say("Done."))] * 3,
    "an empty reply": [[]],
    "only thinking": [thoughtful()],
    "thinking up to the cap": [capped(think("round and round"))],
    "an announcement": [thoughtful(say("Now I'll test it:"))],
    "markup": [thoughtful(say("<bash>make</bash>"))],
    "an unparsable call": [refusal(500, "error parsing tool call")],
    "a repeated call": [thoughtful(read(".")), thoughtful(read("."))],
}


@pytest.mark.parametrize("steps", NOTED.values(), ids=NOTED)
def test_a_note_travels_in_a_tool_result(local, server, steps):
    assert local.run(thoughtful(FIX), *steps, thoughtful(RUN_TEST), CLAIM).verdict["status"] == "verified"
    last = server.requests[-1]
    assert user_messages(last) == ["Fix total()."]
    assert codehamr.NOTE in "".join(outputs(last))
    assert all(map(keeps_prefix, server.requests, server.requests[1:]))
    assert len(set(map(flat, server.requests))) == len(server.requests)


def test_a_failed_pinned_check_travels_in_a_tool_result(local, server):
    local.run(thoughtful(FIX), ANSWER, GIVE_UP, flags="--yolo -p --check 'echo two totals differ; false'")
    assert "two totals differ" in local.results[0]
    assert keeps_prefix(*server.requests[-2:])


def test_a_note_that_replaces_a_reply_asks_for_the_whole_answer_again(local):
    local.run(FIX, say("The cause was a plus sign."), GIVE_UP)
    assert "whole final answer" in local.results[0]


def test_steering_comes_with_the_next_result_after_all_calls_of_the_step(local, server):
    agent = local.agent(thoughtful(read("."), read("shop.py")), thoughtful(read("test_shop.py")), ANSWER)
    agent.turn("Look.", once("Only at «shop.py».", "Be\nbrief."))
    first, second = outputs(server.requests[1])
    assert "Only at" not in first
    assert second.index("price + count") < second.index("Only at «shop.py».") < second.index("Be\nbrief.")
    assert user_messages(server.requests[-1]) == ["Look."]
    assert all(map(keeps_prefix, server.requests, server.requests[1:]))


@pytest.mark.parametrize("earlier", [[], [thoughtful(read("."))]], ids=["no result yet", "after a result"])
def test_steering_that_meets_the_final_reply_still_reaches_the_model_in_this_turn(local, server, earlier):
    agent = local.agent(*earlier, ANSWER, say("Es addiert."))
    agent.turn("Look.", lambda: ["In German."] if len(server.requests) == len(earlier) + 1 else [])
    assert "In German." in json.dumps(server.requests[-1]["input"][-1])
    assert [event.text for event in local.events if isinstance(event, codehamr.Reply)] == ["Es addiert."]
    assert keeps_prefix(*server.requests[-2:])


def test_a_note_never_goes_into_a_result_of_an_earlier_turn(local, server):
    local.talk(read("."), NO, [], ANSWER, prompts=["One.", "Two."])
    assert codehamr.NOTE not in local.results[0]
    assert keeps_prefix(*server.requests[-2:], render=flat)


def test_notes_and_steering_stay_in_place_after_a_resume(local, server):
    local.agent(thoughtful(FIX), say("Done."), RUN_TEST, CLAIM).turn("Fix it.", once("Be brief."))
    local.put("AGENTS.md", "New rules.")
    local.run(ANSWER, flags="-p --resume")
    assert flat(server.requests[-1]).startswith(flat(server.requests[-2]))


def interrupting(kind):
    """A listener that presses Ctrl+C at the first event of a kind."""
    pending = [kind]

    def listen(event):
        if type(event) in pending:
            pending.clear()
            raise KeyboardInterrupt

    return listen


CUTS = {  # the steps, and the event at which Ctrl+C comes
    "ctrl+c in a stream": ([ANSWER], codehamr.Delta),
    "ctrl+c before a call": ([[say("Looking."), read("."), read("x")]], codehamr.Call),
    "ctrl+c between calls": ([[read("."), read("x")]], codehamr.Result),
    "ctrl+c after a result": ([read(".")], codehamr.Result),
    "ctrl+c before the judgement": ([FIX, CLAIM], codehamr.Reply),
    "an error at once": ([NO], None),
    "an error after a result": ([read("."), NO], None),
    "an error after a note": ([[], NO], None),
    "an error after a reply cut at the cap": ([read("."), capped(say("It is")), NO], None),
    "the step limit": ([read(f"file{number}") for number in range(9)], None),
    "a loop": ([bash("true")], None),
    "empty replies": ([[]], None),
    "endless thinking": ([capped(think("hm"))], None),
}


@pytest.mark.parametrize(("steps", "event"), CUTS.values(), ids=CUTS)
@pytest.mark.parametrize("resumed", [False, True], ids=["same process", "resumed"])
def test_roles_alternate_after_a_turn_was_cut_short(local, server, steps, event, resumed):
    agent = local.agent(*steps, listener=interrupting(event), max_steps=8)
    assert agent.turn("One.").status is not codehamr.Status.UNCHANGED
    before = server.requests[-1]
    server.script(NO)
    (local.agent(resume="") if resumed else agent).turn("Two.")
    server.script(ANSWER)
    (local.agent(resume="") if resumed else agent).turn("Three.")
    after = server.requests[-1]
    assert alternates(after) and keeps_prefix(before, after, flat)
    assert [text for text in user_messages(after) if not text.startswith(codehamr.NOTE)] == ["One.", "Two.", "Three."]


def test_roles_alternate_through_shrinks_of_whole_and_cut_turns(local, server):
    local.configure(context_size=4096)
    for number, ending in enumerate([[ANSWER], [NO], [capped(say("It is")), read("."), NO], [ANSWER]] * 2):
        agent = local.agent([], *local.reading(4), *ending, resume="" if number else None)
        agent.turn(f"Task {number}.", once("Be brief."))
    assert sum(isinstance(event, codehamr.Shrink) for event in local.events) > 3
    assert all(map(alternates, server.requests))
    assert "Task 7." in flat(server.requests[-1])


@pytest.mark.parametrize("ending", [ANSWER, NO], ids=["whole", "cut short"])
def test_a_warm_up_holds_all_that_the_next_request_has_before_its_prompt(local, server, ending):
    server.be_ollama("temperature 0.6")
    agent = local.agent(thoughtful(read(".")), ending, ANSWER)
    agent.turn("One.")
    agent.context.warm()
    warm = json.loads(server.hits[-1].body)
    agent.turn("Two.")
    real = server.requests[-1]
    assert warm["max_output_tokens"] <= 16
    assert warm | {"input": warm["input"][:-1], "max_output_tokens": 0} == real | {
        "input": real["input"][:-1],
        "max_output_tokens": 0,
    }


@pytest.mark.parametrize("between", ["nothing", "a result"])
def test_the_strict_server_refuses_what_mistrals_templates_do(between):
    prompt = codehamr.message("user", "Hi.")
    step = [read(".") | {"call_id": "c"}, codehamr.result_item("c", "")] * (between == "a result")
    assert "alternate" in objection({"input": [prompt, *step, prompt]})
    assert objection({"input": [prompt, *step, codehamr.message("assistant", "Yes."), prompt]}) is None
