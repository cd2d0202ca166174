"""The Responses client: what it sends, how it reads streams, what it retries and what it advises."""

import subprocess
import threading

import pytest

from codehamr import Status
from project import ANSWER, wait_until
from server import Reply, delta, end, flat, frame, frames, page, read, refusal, say, think, write

KEY = "sk-test-0123456789abcdef"
AT_ONCE = {"Retry-After": "0"}


def of_type(result, kind):
    return [event for event in result.events if event["type"] == kind]


def final_text(result):
    assert result.code == 0, result
    return of_type(result, "reply")[-1]["text"]


def test_a_request_has_the_portable_shape(local, server):
    local.run([say("Looking."), read("shop.py")], ANSWER)
    request = server.requests[-1]
    assert set(request) == {"model", "stream", "store", "instructions", "tools", "input", "max_output_tokens"}
    assert (request["model"], request["stream"], request["store"]) == ("scripted", True, False)
    assert {tool["name"]: list(tool["parameters"]["properties"]) for tool in request["tools"]} == {
        "bash": ["command", "timeout"],
        "read_file": ["path", "offset", "limit"],
        "write_file": ["path", "content"],
        "edit_file": ["path", "old_string", "new_string"],
    }
    assert not any("id" in item for item in request["input"])
    assert not any("Authorization" in hit.headers for hit in server.hits)


@pytest.mark.parametrize(
    ("base", "path"),
    [("/", "/v1"), ("/v1", "/v1"), ("/v1/", "/v1"), ("/llm", "/llm/v1"), ("/api/v1", "/api/v1"), ("/v10", "/v10/v1")],
)
def test_the_url_keeps_its_prefix_and_gets_v1_once(local, server, base, path):
    local.configure(url=server.url + base)
    assert local.run(ANSWER).code == 0
    assert server.hits[-1].path == f"{path}/responses"


def test_openrouters_cache_is_switched_on_and_a_session_keeps_its_id(local, server):
    local.configure(url=f"{server.url}/openrouter.ai/api/v1")
    local.run(read("."), ANSWER)
    first, second = server.requests
    assert first["cache_control"] == {"type": "ephemeral"}
    assert first["session_id"] == second["session_id"]


def test_reasoning_calls_and_phase_go_back_as_received(local, server):
    thought = {**think("hm"), "id": "rs_1", "status": "completed", "encrypted_content": "x", "signature": "s"}
    spelt = {**read("."), "arguments": '{ "path":"." }', "call_id": "c1"}
    local.run([thought, {**say("Looking."), "phase": "commentary"}, spelt], ANSWER)
    _, reasoning, text, call, _ = server.requests[1]["input"]
    assert (reasoning, call, text["phase"]) == (thought, spelt, "commentary")


def test_reasoning_is_not_sent_to_another_model(local, server):
    local.run([think("private"), ANSWER])
    local.run(ANSWER, flags="-p --resume --model other")
    assert "It adds them." in flat(server.requests[-1])
    assert "private" not in flat(server.requests[-1])


def test_half_a_surrogate_pair_is_never_sent_back(local):
    assert local.run([think("\ud83d"), say("a \udc80"), read("\udc80")], say("b \ud83d")).code == 0
    assert local.run(ANSWER, flags="-p --resume").code == 0


STREAMS = {
    "comments and unknown events": [b": PROCESSING\n\n", frame({"type": "new"}), delta("hé"), end(), b"data: [DONE]\n"],
    "crlf": [piece.replace(b"\n", b"\r\n") for piece in frames(say("hé"))],
    "no space after data": [piece.replace(b"data: ", b"data:") for piece in frames(say("hé"))],
    "no last newline": [delta("hé"), end().rstrip()],
    "openrouter's names": [delta("hm", "reasoning"), delta("hé", "content_part"), end("done")],
    "nulls": [frame({"type": "response.created", "error": None}), delta("hé"), end(output=None, usage=None)],
    "text only in its item": [frame({"type": "response.output_item.done", "item": say("hé")}), end()],
    "text only in the final list": [end(output=[say("hé")])],
    "no hang-up after the end": [delta("hé"), end(), threading.Event()],
}


@pytest.mark.parametrize("pieces", STREAMS.values(), ids=STREAMS)
def test_each_dialect_of_stream_gives_the_text_once(local, pieces):
    assert final_text(local.run(Reply(pieces))) == "hé"


@pytest.mark.parametrize("ending", [end("incomplete"), end(status="incomplete")], ids=["event", "status"])
def test_an_incomplete_answer_is_continued(local, ending):
    assert final_text(local.run(Reply([delta("one, "), ending]), say("two"))) == "one, two"


PASSING = {
    "429": refusal(429, "busy", AT_ONCE),
    "500": refusal(500, "busy", AT_ONCE),
    "html 502": Reply([b"<h1>busy</h1>"], 502, AT_ONCE),
    "503 with a date": refusal(503, "busy", {"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}),
    "failed": Reply([delta("half"), end("failed", error={"code": "server_error", "message": "busy"})]),
    "failed status": Reply([end(status="failed", error={"message": "busy"})]),
    "flat error": Reply([frame({"type": "error", "message": "busy"})]),
    "an error under status 200": page({"error": {"code": 429, "message": "busy"}}),
    "a cache that other clients fill": refusal(500, "busy: Context size has been exceeded.", AT_ONCE),
    "untyped error": Reply([frame({"error": {"code": 500, "message": "busy"}})]),
    "a failure that repeats the instructions": Reply(
        [end("failed", error={"message": "busy"}, instructions="Mind the context length.")]
    ),
    "upstream cause": page({"error": {"message": "Provider returned error", "metadata": {"raw": "busy"}}}, 502),
}


@pytest.mark.parametrize("failure", PASSING.values(), ids=PASSING)
def test_a_passing_failure_is_retried_visibly(local, server, failure):
    result = local.run(failure, ANSWER)
    assert final_text(result) == "It adds them."
    assert ["busy" in event["text"] for event in of_type(result, "retry")] == [True]
    assert server.requests[0] == server.requests[1]


def test_the_servers_wish_for_a_pause_is_followed(local):
    result = local.run(refusal(429, "busy", {"Retry-After": "0.05"}), ANSWER)
    assert [event["seconds"] for event in of_type(result, "retry")] == [0.05]


@pytest.mark.parametrize(
    "failure",
    [
        refusal(503, "busy"),
        Reply(frames(write("made", "x"))[:-1]),
        Reply([b"ff\r\n" + delta("half")], headers={"Transfer-Encoding": "chunked"}),
    ],
    ids=["503", "clean end", "broken chunk"],
)
def test_retries_are_bounded_and_end_in_an_error(local, server, failure):
    result = local.run(failure)
    assert (result.code, result.verdict["changed"]) == (1, [])
    assert 3 <= len(server.requests) <= 8


FINAL = {
    "403": (refusal(403, "Forbidden"), "key"),
    "402": (refusal(402, "Payment required"), "credit"),
    "402 in the stream": (Reply([frame({"error": {"code": 402, "message": "Payment required"}})]), "credit"),
    "no quota": (page({"error": {"message": "Over quota", "code": "insufficient_quota"}}, 429), "credit"),
    "vllm's missing model": (refusal(404, "The model `scripted` does not exist."), "--model"),
    "openrouter's missing model": (refusal(400, "scripted is not a valid model ID"), "--model"),
    "openrouter's routing": (refusal(404, "No endpoints found that support tool use."), "another model"),
    "only chat completions": (Reply([b"404 page not found"], 404, {}), "/chat/completions"),
    "400": (refusal(400, "Unknown parameter: 'provider'"), "provider"),
    "an error under status 200": (page({"error": "Unexpected endpoint or method."}), "Unexpected endpoint"),
    "a web page": (Reply([b"<html>Sign in</html>"], headers={"Content-Type": "text/html"}), "url"),
}


@pytest.mark.parametrize(("failure", "word"), FINAL.values(), ids=FINAL)
def test_a_lasting_failure_says_what_to_do_and_is_not_retried(local, server, failure, word):
    result = local.run(failure)
    assert (result.code, len(server.requests)) == (1, 1)
    assert word in result.verdict["reason"]


@pytest.mark.parametrize(
    "answer",
    [Reply([b"Not Found"], 404, {}), page({"detail": "Not Found"}, 404), page({"detail": "Method Not Allowed"}, 405)],
    ids=["plain", "fastapi", "405"],
)
def test_a_server_with_no_responses_endpoint_is_answered_with_what_does_work(local, answer):
    reason = local.run(answer).verdict["reason"]
    assert all(word in reason for word in ("/chat/completions", "LM Studio", "LiteLLM"))
    assert "update" not in reason.lower()


@pytest.mark.parametrize(
    ("parameters", "extra", "sent"),
    [
        ('top_k     20\ntemperature      0.6\nstop  "<|im_end|>"', {}, 0.6),
        ("temperature 0", {}, 0),
        ("top_k 20", {}, 0.8),
        ("temperature 0.6", {"temperature": 0.2}, 0.2),
    ],
    ids=["its own", "zero", "ollama's default", "the profile's"],
)
def test_ollama_is_sent_the_models_temperature(local, server, parameters, extra, sent):
    local.configure(extra=extra)
    server.be_ollama(parameters)
    local.run(read("."), ANSWER)
    assert [request["temperature"] for request in server.requests] == [sent, sent]


def test_a_model_that_is_pulled_after_the_first_turn_gets_its_own_temperature(local, server):
    missing = refusal(404, "model 'scripted' not found")
    server.pages |= {"/api/ps": {"models": []}, "/api/show": missing}
    agent = local.agent(missing, ANSWER)
    assert agent.turn("One.").status is Status.ERROR
    server.be_ollama("temperature 0.6")
    agent.turn("Two.")
    assert server.requests[-1]["temperature"] == 0.6


@pytest.mark.parametrize(
    ("usage", "cost"),
    [
        ({"cost": 0.012, "input_tokens_details": {"cached_tokens": 590}}, 0.012),
        ({"cost": 0.01, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.2}}, 0.21),
        ({"cost": 0.01, "is_byok": False, "cost_details": {"upstream_inference_cost": 0.2}}, 0.01),
        ({"cost": None}, 0),
        ({"cost": float("nan")}, 0),
    ],
)
def test_cost_is_the_sum_of_what_was_billed(local, usage, cost):
    steps = (Reply(frames(item, input_tokens=600, output_tokens=7, **usage)) for item in (read("."), ANSWER))
    verdict = local.run(*steps).verdict
    assert (verdict["input_tokens"], verdict["output_tokens"], verdict["cost"]) == (1200, 14, pytest.approx(2 * cost))


@pytest.mark.parametrize(("key", "inferences"), [(KEY, 1), ("", 0)])
def test_an_interactive_start_spends_one_tiny_request_only_on_a_key(project, server, key, inferences):
    project.configure(key=key)
    with project.start(flags="--yolo", prompt="", stdin=subprocess.PIPE) as process:
        wait_until(lambda: any(hit.path.endswith("/responses" if key else "/models") for hit in server.hits))
        process.communicate(b"", timeout=30)
    assert [len(hit.body) < 500 for hit in server.hits if hit.method == "POST"] == [True] * inferences
    assert not server.requests
