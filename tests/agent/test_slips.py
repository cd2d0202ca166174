"""When the conversation is the cause, the next request differs and the user is told why. An honest answer stands."""

import pytest

import codehamr
from project import ANSWER, CLAIM, FIX, RUN_TEST
from server import Reply, capped, delta, flat, frame, read, refusal, say, think

HERMES = '<tool_call>{"name": "bash", "arguments": {"command": "touch made"}}</tool_call>'
MARKUP = {
    "glm": "<tool_call>bash<arg_key>command</arg_key><arg_value>touch made</arg_value></tool_call>",
    "gemma": '<|tool_call>call:bash{command:<|"|>touch made<|"|>}<tool_call|>',
    "gemma without its tokens": 'call:bash{command:"touch made"}',
    "harmony": '<|channel|>commentary to=functions.bash <|constrain|>json<|message|>{"command": "touch made"}',
    "harmony without the prefix": '<|channel|>commentary to=bash <|message|>{"command": "touch made"}',
    "mistral": '[TOOL_CALLS]bash[ARGS]{"command": "touch made"}',
    "a made-up name": '{"name": "Run", "arguments": {"command": "touch made"}}',
    "mistral without its first token": 'bash[ARGS]{"command": "touch made"}',
    "mistral without its tokens": 'bash{"command": "touch made"}',
    "lm studio": '[TOOL_REQUEST]{"name": "bash", "arguments": {"command": "touch made"}}[END_TOOL_REQUEST]',
    "deepseek": '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>bash<｜tool▁sep｜>{"command": "touch made"}',
    "kimi": '<|tool_call_begin|>functions.bash:0<|tool_call_argument_begin|>{"command": "touch made"}',
    "lfm2": '<|tool_call_start|>[bash(command="touch made")]<|tool_call_end|>',
    "invoke": '<invoke name="read_file">\n  <parameter name="path">shop.py</parameter>\n</invoke>',
    "pythonic": '[write_file(path="made", content="x")]',
    "pythonic in another order": '[write_file(content="x", path="made")]',
    "pythonic by position": 'read_file("shop.py")',
    "react": 'Action: bash\nAction Input: {"command": "touch made"}',
    "a made-up tag": "Creating it.\n<bash>touch made</bash>",
    "a made-up tag with attributes": '<read_file path="shop.py"/>',
    "made-up json": '{"tool": "bash", "command": "touch made"}',
    "an invented result": f"{HERMES}\n<tool_response>done</tool_response>\nThe file is there.",
    "the name last, then a result": '{"arguments": {"command": "touch made"}, "name": "bash"}\nResult: done',
    "stopped halfway": HERMES[:-20],
}
ANNOUNCEMENTS = [
    "Now I'll fix it:",
    "The bug is in total(). Let me run the tests.",
    "I see the cause.\n\nNext, I’m going to edit shop.py.",
    "I need to read the test first.",
    "Let's look at the caller...",
    "Let me check if the tests pass.",
    "Now I will run the tests once more.",
    "Let me look at your config:",
    "Let me run the tests:\n```bash\npytest -q\n```",
]
ANSWERS = [
    "It adds them. Let me know if it should multiply.",
    "Let me explain. It adds the two numbers.",
    "If you agree, I'll change it.",
    "I'll add a test whenever you like.",
    "Shall I fix it, or will you?",
    "I need to know which currency is meant.",
    "It is correct, so I will not change it.",
    "The rest is fine, so I'll leave it as it is.",
    "I used read_file and bash to look at it.",
    "Run it like this:\n```bash\npython3 shop.py\n```",
    "The script starts with #!/bin/bash and calls <function> twice.",
    "While n < max_calls the bash script retries.",
    "The <tooltip> now shows the bash version.",
    "I renamed load() to read_file(path=...).",
    "Pass --to=bash to convert.",
    "A <tool_call> tag wraps each call.",
    '<tool_call>{"name": "get_weather", "arguments": {}}</tool_call>',
    '{"name": "shop", "version": "1.0"}',
    "Unverified: I need to have a database running.",
]


def notices(result):
    return "\n".join(event["text"] for event in result.events if event["type"] == "notice")


def all_differ(requests):
    return len(set(map(flat, requests))) == len(requests)


def news(request):
    item = request["input"][-1]
    return item.get("output") or item["content"]


@pytest.mark.parametrize("text", MARKUP.values(), ids=MARKUP)
def test_markup_in_any_dialect_is_sent_back_and_never_runs_or_succeeds(local, server, text):
    result = local.run(say(text))
    assert (result.code, (local.dir / "made").exists()) == (3, False)
    assert 1 < len(server.requests) < 8 and all_differ(server.requests)
    assert "tool call" in news(server.requests[1])
    assert "template" in notices(result) and "template" in result.verdict["reason"]


def test_a_model_that_mends_its_markup_goes_on(local):
    assert local.run(say(MARKUP["glm"]), FIX, say(MARKUP["glm"]), RUN_TEST, CLAIM).verdict["status"] == "verified"


def test_markup_that_the_cap_splits_in_two_is_no_answer(local):
    result = local.run(capped(say(HERMES[:-20])), say(HERMES[-20:]), ANSWER, flags="--yolo -p")
    assert result.code != 0 or "<tool_call>" not in result.out
    assert not (local.dir / "made").exists()


@pytest.mark.parametrize("text", [*ANNOUNCEMENTS, f"It looks like this:\n```xml\n{HERMES}\n```"])
def test_an_announcement_or_fenced_markup_is_sent_back_once_and_then_stands(local, server, text):
    result = local.run(say(text), flags="--yolo -p")
    assert (result.code, result.out, len(server.requests)) == (0, text + "\n", 2)
    assert news(server.requests[1]).startswith(codehamr.NOTE)
    assert not (local.dir / "made").exists()


def test_an_announcement_after_an_edit_is_nudged_on_and_is_no_rejection(local, server):
    result = local.run(FIX, say("Next I will run the tests."), RUN_TEST, CLAIM)
    assert result.verdict["status"] == "verified"
    assert codehamr.NOTE in local.results[0]
    assert not any(event["type"] == "rejection" for event in result.events)


@pytest.mark.parametrize("text", ANSWERS)
def test_an_honest_answer_is_never_sent_back(local, server, text):
    assert (local.run(say(text), flags="-p").out, len(server.requests)) == (text + "\n", 1)


UNPARSABLE = {
    "ollama's xml": refusal(500, "XML syntax error on line 3: element <parameter> closed by </function>"),
    "ollama's json": refusal(500, "error parsing tool call: raw='{\"command\": ', err=unexpected end of JSON input"),
    "llama-server": Reply(
        [delta("Well"), frame({"error": {"code": 500, "message": "Failed to parse input at pos 9"}})]
    ),
}


@pytest.mark.parametrize("failure", UNPARSABLE.values(), ids=UNPARSABLE)
@pytest.mark.parametrize("earlier", [[], [read(".")]], ids=["first step", "later"])
def test_a_call_that_the_server_cannot_parse_changes_the_next_request(local, server, failure, earlier):
    result = local.run(*earlier, failure, ANSWER)
    assert (result.code, all_differ(server.requests)) == (0, True)
    assert "parse" in news(server.requests[-1])
    assert "parser" in notices(result)


def test_unparsable_calls_end_the_turn_even_if_each_error_is_new(local, server):
    result = local.run(lambda _: refusal(500, f"XML syntax error on line {len(server.requests)}"))
    assert result.code == 3
    assert len(server.requests) < 8 and all_differ(server.requests)
    assert "XML syntax error" in result.verdict["reason"]


@pytest.mark.parametrize("is_ollama", [True, False])
def test_a_stream_that_ends_early_twice_is_an_unparsable_call_only_on_ollama(local, server, is_ollama):
    if is_ollama:
        server.be_ollama()
    early = Reply([delta("I should write the file", "reasoning_summary_text")])
    assert local.run(early, early, ANSWER).code == 0
    first, second, third = server.requests
    assert first == second
    assert ("parse" in news(third), third != second) == (is_ollama, is_ollama)


THINKING = {"as an item": think("round and round " * 50), "as text": say("<think>\n" + "round and round " * 50)}


@pytest.mark.parametrize("thinking", THINKING.values(), ids=THINKING)
def test_thinking_that_uses_up_the_cap_is_sent_back_twice_at_most(local, server, thinking):
    result = local.run(capped(thinking))
    assert (result.code, len(server.requests), all_differ(server.requests)) == (3, 3, True)
    assert "thinking" in news(server.requests[1])
    assert "max_tokens" in notices(result) and "max_tokens" in result.verdict["reason"]


@pytest.mark.parametrize("thinking", THINKING.values(), ids=THINKING)
def test_lost_thinking_is_no_part_of_the_answer(local, thinking):
    assert local.run(capped(thinking), ANSWER, flags="-p").out == "It adds them.\n"


def test_a_copy_of_the_stand_in_for_a_reply_is_no_answer():
    said = codehamr.Said([], codehamr.NO_REPLY, [], cut=False, thought=False, printed=False)
    assert codehamr.slip_in(said) is codehamr.EMPTY
