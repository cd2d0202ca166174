"""Whatever the model sends becomes a well-formed call, or a short error for it."""

import json

import pytest

from codehamr import repair_call, seconds_for, split_printed_calls
from project import ANSWER, GIVE_UP
from server import Reply, bash, call, capped, frame, frames, read, say, write

ARGUMENTS = {"path": "new.txt", "content": "one\n  two\n"}
AS_JSON = json.dumps({"name": "write_file", "arguments": ARGUMENTS})


def as_xml(content="one\n  two\n"):
    fields = f"<parameter=path>\nnew.txt\n</parameter>\n<parameter=content>\n{content}\n</parameter>"
    return f"<function=write_file>\n{fields}\n</function>"


def calls_in(request):
    return [item for item in request["input"] if item["type"] == "function_call"]


def hints(result):
    return [event for event in result.events if event["type"] == "notice" and "template" in event["text"]]


REPAIRABLE = {
    "filename": call("write_file", filename="new.txt", content=ARGUMENTS["content"]),
    "file_path": call("write_file", file_path="new.txt", contents=ARGUMENTS["content"]),
    "camel case": call("write_file", filePath="new.txt", content=ARGUMENTS["content"]),
    "stray keys": call("write_file", **ARGUMENTS, description="why", append=False),
    "encoded twice": call("write_file", raw=json.dumps(json.dumps(ARGUMENTS))),
    "wrapped": call("write_file", arguments=ARGUMENTS),
    "raw newlines": call("write_file", raw='{"path": "new.txt", "content": "one\n  two\n"}'),
    "prefixed name": call("functions.write_file", **ARGUMENTS),
    "a template token in the name": call("write_file<|channel|>commentary", **ARGUMENTS),
    "a line end in the name": call("write_file\n", **ARGUMENTS),
}


@pytest.mark.parametrize("item", REPAIRABLE.values(), ids=REPAIRABLE)
def test_an_unambiguous_call_is_repaired(item):
    sent, arguments, error = repair_call(item, set())
    assert (arguments, error) == (ARGUMENTS, "")
    assert (sent["name"], json.loads(sent["arguments"])) == ("write_file", ARGUMENTS)


def test_a_repaired_call_runs_and_enters_history_well_formed(local, server):
    local.run(call("write_file<|end|>", raw='{"filename": "new.txt", "content": "one\n  two\n"}'), GIVE_UP)
    assert local.get("new.txt") == b"one\n  two\n"
    [sent] = calls_in(server.requests[-1])
    assert (sent["name"], json.loads(sent["arguments"])) == ("write_file", ARGUMENTS)


@pytest.mark.parametrize(
    ("given", "seconds"),
    [(30, 30), ("30", 30), ("30s", 30), (30.0, 30), (3600, 3600), (120_000, 120), ("5000", 5), (10**9, 3600),
     (None, 120), (0, 120), (-1, 120)],
)  # fmt: skip
def test_a_timeout_is_in_seconds_unless_it_can_only_be_milliseconds(given, seconds):
    _, arguments, error = repair_call(bash("make", timeout=given), set())
    assert (seconds_for(arguments.get("timeout", 0)), error) == (seconds, "")


@pytest.mark.parametrize("numbers", [{"offset": "2", "limit": 1.0}, {"offset": 2, "limit": None}])
def test_numbers_are_fitted_to_their_type(local, numbers):
    local.run(read("shop.py", **numbers), ANSWER)
    assert local.results[0].startswith("2\t")


REFUSED = {
    "two paths": (call("write_file", file="new.txt", filename="b", content=""), "path, content"),
    "no content": (call("write_file", path="new.txt"), "path, content"),
    "null content": (call("write_file", path="new.txt", content=None), "path, content"),
    "append": (call("write_file", **ARGUMENTS, append=True), "path, content"),
    "append as a mode": (call("write_file", **ARGUMENTS, mode="append"), "path, content"),
    "a list for a command": (call("bash", command=["touch", "new.txt"]), "command"),
    "another folder": (call("bash", command="touch new.txt", cwd="src"), "command"),
    "a timeout in words": (bash("touch new.txt", timeout="a while"), "timeout"),
    "no arguments": (call("bash", raw=""), "command"),
    "not an object": (call("bash", raw='["touch new.txt"]'), "JSON object"),
    "cut in a string": (call("write_file", raw='{"path": "new.txt", "content": "on'), "smaller"),
    "cut before the brace": (call("bash", raw='{"command": "touch new.txt"'), "smaller"),
    "endless nesting": (call("bash", raw="[" * 5000), "JSON object"),
    "unknown tool": (call("create file!", **ARGUMENTS), "bash, read_file, write_file, edit_file"),
}


@pytest.mark.parametrize(("item", "words"), REFUSED.values(), ids=REFUSED)
def test_a_doubtful_call_is_not_run_and_gets_a_short_error(local, item, words):
    local.run(item, GIVE_UP)
    assert not (local.dir / "new.txt").exists()
    assert words in local.results[0]
    assert len(local.results[0]) < 300


def test_a_broken_call_does_not_cost_its_neighbours(local):
    local.run([write("a", "1"), call("bash", raw="{"), write("b", "2")], GIVE_UP)
    assert (local.get("a"), local.get("b"), len(local.results)) == (b"1", b"2", 3)


@pytest.mark.parametrize("call_id", ["same", "", None])
def test_missing_and_repeated_ids_are_replaced(local, server, call_id):
    first, second, third = ({**write(name, name), "call_id": call_id} for name in "abc")
    assert local.run([first, second], third, GIVE_UP).verdict["changed"] == ["a", "b", "c"]
    assert len({item["call_id"] for item in calls_in(server.requests[-1])}) == 3


def done(item, call_id):
    return frame({"type": "response.output_item.done", "output_index": 0, "item": {**item, "call_id": call_id}})


def ending(*items):
    output = [{**item, "call_id": f"final_{number}"} for number, item in enumerate(items)]
    return frame({"type": "response.completed", "response": {"output": output, "usage": None}})


A, B = write("a", "1"), write("b", "2")


@pytest.mark.parametrize(
    "pieces",
    [[done(A, "1"), done(B, "2"), ending()], [done(A, "1"), done(B, "2"), ending(A, B)], [ending(A, B)]],
    ids=["one index, empty final list", "other ids in the final list", "only the final list"],
)
def test_each_streamed_call_runs_once_in_order(local, server, pieces):
    local.run(Reply(pieces), GIVE_UP)
    assert [item["arguments"] for item in calls_in(server.requests[-1])] == [A["arguments"], B["arguments"]]


PRINTED = {
    "qwen": f"<tool_call>\n{as_xml()}\n</tool_call>",
    "qwen without the opening tag": f"I will write it.\n{as_xml()}\n</tool_call>\n",
    "qwen in the same line": f"I will write it. {as_xml()}\n</tool_call>",
    "hermes": f"I will write it. <tool_call>{AS_JSON}</tool_call>",
    "hermes without the closing tag": f"<tool_call>\n{AS_JSON}",
    "array": f"<tool_call>[{AS_JSON}]</tool_call>",
    "bare": AS_JSON,
    "bare after a space": f" {AS_JSON}",
    "bare and indented": "Writing.\n" + json.dumps(json.loads(AS_JSON), indent=2),
    "bare array and indented": json.dumps([json.loads(AS_JSON)], indent=2),
    "parameters": AS_JSON.replace("arguments", "parameters"),
    "after a fence": f"```py\nx = 1\n```\n<tool_call>{AS_JSON}</tool_call>",
}


@pytest.mark.parametrize("text", PRINTED.values(), ids=PRINTED)
def test_a_call_printed_at_the_end_of_a_reply_is_a_call(text):
    words, [found] = split_printed_calls(text)
    assert repair_call(found, set()).arguments == ARGUMENTS
    assert "write_file" not in words


def test_a_printed_call_runs_and_enters_history_as_a_real_one(local, server):
    result = local.run(say(PRINTED["hermes"]), GIVE_UP)
    assert local.get("new.txt") == b"one\n  two\n"
    assert len(hints(result)) == len(calls_in(server.requests[-1])) == 1
    assert not any("write_file" in item.get("content", "") for item in server.requests[-1]["input"])


def test_a_printed_call_never_writes_part_of_its_content(local):
    content = "Qwen writes <parameter=name> before a value."
    local.run(say(as_xml(content)), GIVE_UP)
    assert not (local.dir / "new.txt").exists() or local.get("new.txt") == content.encode()


@pytest.mark.parametrize("tag", ["</parameter>", "</content>"])
def test_a_stray_closing_tag_in_a_printed_call_is_an_error(local, tag):
    local.run(say(as_xml(f"one\n{tag}")), GIVE_UP)
    assert not (local.dir / "new.txt").exists()
    assert local.results[0].startswith("Error")


def test_a_printed_call_never_runs_on_into_the_next_one(local):
    second = as_xml("second").replace("new.txt", "other.txt")
    local.run(say(f"{as_xml()}\nAnd the other file:\n{second}"), GIVE_UP)
    assert (local.get("other.txt"), (local.dir / "new.txt").exists()) == (b"second", False)


def test_printed_calls_pass_the_gate_and_the_hint_comes_once(local):
    result = local.run(say(f"{AS_JSON}\n{AS_JSON}"), say(as_xml()), ANSWER, flags="--json -p")
    assert ["denied" in text.lower() for text in local.results] == [True] * 3
    assert not (local.dir / "new.txt").exists()
    assert len(hints(result)) == 1


QUOTED = {
    "fenced": f"Like this:\n```json\n{AS_JSON}\n```",
    "in an open fence": f"```\n{as_xml()}",
    "inline code": f"It sends `<tool_call>{AS_JSON}</tool_call>`",
    "words follow": f"<tool_call>{AS_JSON}</tool_call>\nis what such a call looks like.",
    "in a block quote": f"The README says:\n> <tool_call>{AS_JSON}</tool_call>",
    "indented": f"For example:\n\n    {AS_JSON}",
    "in a fence opened on its line": f"```xml <tool_call>{AS_JSON}</tool_call>",
    "in a tilde fence": f"Like this:\n~~~\n{AS_JSON}",
    "other json": '{"name": "shop", "arguments": {"path": "new.txt"}}',
}


@pytest.mark.parametrize("text", QUOTED.values(), ids=QUOTED)
def test_a_quoted_call_stays_text(text):
    assert split_printed_calls(text) == (text, [])


def test_a_call_that_is_both_printed_and_sent_runs_once(local):
    local.run([say(AS_JSON), call("write_file", **ARGUMENTS)], GIVE_UP)
    assert len(local.results) == 1


@pytest.mark.parametrize("response", [{"status": "incomplete"}, {"usage": {"output_tokens": 99_999}}], ids=str)
def test_the_last_call_of_a_cut_response_never_runs(local, response):
    last = frame({"type": "response.completed", "response": response})
    assert local.run(Reply([done(A, "1"), done(B, "2"), last]), GIVE_UP).verdict["changed"] == ["a"]
    assert "smaller pieces" in local.results[1]


@pytest.mark.parametrize(
    "item",
    [bash("rm shop.py"), say(json.dumps({"name": "bash", "arguments": {"command": "rm shop.py"}}))],
    ids=["closed by the server", "printed"],
)
@pytest.mark.parametrize("setting", [{}, {"max_tokens": 200}, {"extra": {"max_output_tokens": 200}}], ids=str)
def test_a_call_that_ends_at_the_cap_never_runs_though_it_looks_whole(local, server, item, setting):
    local.configure(**setting)
    server.be_ollama()
    local.run(capped(item), ANSWER)
    assert (local.dir / "shop.py").exists()
    assert "smaller pieces" in local.results[0]


def test_a_call_that_ends_where_the_window_does_never_runs(local, server):
    server.be_ollama(window=8192)
    local.run(Reply(frames(bash("rm shop.py"), input_tokens=8000, output_tokens=192)), ANSWER)
    assert (local.dir / "shop.py").exists()


def test_a_call_from_an_unfinished_response_never_runs(local, server):
    result = local.run(Reply(frames(write("new.txt", "x"))[:-1]), ANSWER)
    assert result.verdict["status"] == "unchanged"
    assert not (local.dir / "new.txt").exists()
    assert server.requests[0] == server.requests[1]
