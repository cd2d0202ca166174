"""The Responses client: what it sends, how it reads streams, retries, waits, and where a key may go."""

import json
import shutil
import ssl
import subprocess
import sys
import threading

import pytest

from project import ANSWER, FIX, GIVE_UP, LAUNCH, wait_until
from server import ModelServer, Reply, bash, flat, frame, frames, page, read, refusal, say, think, write

KEY = "sk-test-0123456789abcdef"
AT_ONCE = {"Retry-After": "0"}
# Loaded into the program by `hurry`, so that its minutes pass in moments.
FAST_CLOCK = """
import time
monotonic, sleep = time.monotonic, time.sleep
time.monotonic = lambda: monotonic() * {0}
time.sleep = lambda seconds: sleep(seconds / {0})
"""


def hurry(project, factor):
    project.env["PYTHONPATH"] = str(project.put("../clock/sitecustomize.py", FAST_CLOCK.format(factor)).parent)


def of_type(result, kind):
    return [event for event in result.events if event["type"] == kind]


def final_text(result):
    assert result.code == 0, result
    return of_type(result, "reply")[-1]["text"]


def test_a_request_has_the_portable_shape(project, server):
    project.run([say("Looking."), read("shop.py")], ANSWER)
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
def test_the_url_keeps_its_prefix_and_gets_v1_once(project, server, base, path):
    project.configure(url=server.url + base)
    assert project.run(ANSWER).code == 0
    assert server.hits[-1].path == f"{path}/responses"


def test_openrouters_cache_is_switched_on_and_a_session_keeps_its_id(project, server):
    project.configure(url=f"{server.url}/openrouter.ai/api/v1")
    project.run(read("."), ANSWER)
    first, second = server.requests
    assert first["cache_control"] == {"type": "ephemeral"}
    assert first["session_id"] == second["session_id"]


def test_reasoning_calls_and_phase_go_back_as_received(project, server):
    thought = {**think("hm"), "id": "rs_1", "status": "completed", "encrypted_content": "x", "signature": "s"}
    spelt = {**read("."), "arguments": '{ "path":"." }', "call_id": "c1"}
    project.run([thought, {**say("Looking."), "phase": "commentary"}, spelt], ANSWER)
    _, reasoning, text, call, _ = server.requests[1]["input"]
    assert (reasoning, call, text["phase"]) == (thought, spelt, "commentary")


def test_reasoning_is_not_sent_to_another_model(project, server):
    project.run([think("private"), ANSWER])
    project.run(ANSWER, flags="-p --resume --model other")
    assert "It adds them." in flat(server.requests[-1])
    assert "private" not in flat(server.requests[-1])


def test_half_a_surrogate_pair_is_never_sent_back(project):
    assert project.run([think("\ud83d"), say("a \udc80"), read("\udc80")], say("b \ud83d")).code == 0
    assert project.run(ANSWER, flags="-p --resume").code == 0


def delta(text, kind="output_text"):
    return frame({"type": f"response.{kind}.delta", "delta": text})


def end(kind="completed", **response):
    return frame({"type": f"response.{kind}", "response": response})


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
def test_each_dialect_of_stream_gives_the_text_once(project, pieces):
    assert final_text(project.run(Reply(pieces))) == "hé"


@pytest.mark.parametrize("ending", [end("incomplete"), end(status="incomplete")], ids=["event", "status"])
def test_an_incomplete_answer_is_continued(project, ending):
    assert final_text(project.run(Reply([delta("one, "), ending]), say("two"))) == "one, two"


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
def test_a_passing_failure_is_retried_visibly(project, server, failure):
    result = project.run(failure, ANSWER)
    assert final_text(result) == "It adds them."
    assert ["busy" in event["text"] for event in of_type(result, "retry")] == [True]
    assert server.requests[0] == server.requests[1]


def test_the_servers_wish_for_a_pause_is_followed(project):
    result = project.run(refusal(429, "busy", {"Retry-After": "0.25"}), ANSWER)
    assert [event["seconds"] for event in of_type(result, "retry")] == [0.25]


@pytest.mark.parametrize(
    "failure",
    [
        refusal(503, "busy"),
        Reply(frames(write("made", "x"))[:-1]),
        Reply([b"ff\r\n" + delta("half")], headers={"Transfer-Encoding": "chunked"}),
    ],
    ids=["503", "clean end", "broken chunk"],
)
def test_retries_are_bounded_and_end_in_an_error(project, server, failure):
    hurry(project, 50)
    result = project.run(failure)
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
def test_a_lasting_failure_says_what_to_do_and_is_not_retried(project, server, failure, word):
    hurry(project, 50)
    result = project.run(failure)
    assert (result.code, len(server.requests)) == (1, 1)
    assert word in result.verdict["reason"]


def test_by_default_a_server_may_read_the_prompt_for_many_minutes(project):
    hurry(project, 300)
    assert final_text(project.run(Reply([2.2, *frames(ANSWER)]))) == "It adds them."


def test_silence_before_any_data_ends_the_turn_and_names_the_setting(project, server):
    project.env["CODEHAMR_IDLE_TIMEOUT"] = "200ms"
    result = project.run(Reply([], hold=threading.Event()))
    assert result.code == 1
    assert "CODEHAMR_IDLE_TIMEOUT" in result.verdict["reason"]
    assert len(server.requests) <= 1


def test_keep_alive_lines_reset_the_idle_timeout(project):
    project.env["CODEHAMR_IDLE_TIMEOUT"] = "2"
    assert final_text(project.run(Reply([b": alive\n\n", 0.1] * 25 + frames(ANSWER)))) == "It adds them."


def test_five_silent_minutes_after_data_ask_for_smaller_pieces(project, server):
    hurry(project, 200)
    stalled = Reply([b"".join(frames(say("Writing."), write("made", "x"))[:-1]), threading.Event()])
    assert project.run(stalled, ANSWER).verdict["changed"] == []
    assert "smaller pieces" in server.requests[1]["input"][-1]["content"]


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
def test_cost_is_the_sum_of_what_was_billed(project, usage, cost):
    steps = (Reply(frames(item, input_tokens=600, output_tokens=7, **usage)) for item in (read("."), ANSWER))
    verdict = project.run(*steps).verdict
    assert (verdict["input_tokens"], verdict["output_tokens"], verdict["cost"]) == (1200, 14, pytest.approx(2 * cost))


def redirect(url):
    return Reply([], 307, {"Location": url})


def test_a_key_follows_a_redirect_only_to_the_same_scheme_host_and_port(project, server):
    project.configure(key=KEY)
    with ModelServer() as other:
        other.pages["/v1/responses"] = redirect(f"http://localhost:{server.server_port}/renamed/responses")
        server.pages["/v1/responses"] = redirect("/moved/responses")
        server.pages["/moved/responses"] = redirect(f"{other.url}/v1/responses")
        assert project.run(ANSWER).code == 0
    keyed = {hit.path: "Authorization" in hit.headers for hit in server.hits if hit.method == "POST"}
    assert keyed == {"/v1/responses": True, "/moved/responses": True, "/renamed/responses": False}
    assert ["Authorization" in hit.headers for hit in other.hits] == [False]


@pytest.mark.parametrize("location", ["/v1/responses", "file://{}/shop.py", "http://[broken"])
def test_a_redirect_that_leads_nowhere_is_an_error(project, server, location):
    hurry(project, 50)
    server.pages["/v1/responses"] = redirect(location.format(project.dir))
    result = project.run()
    assert result.code == 1
    assert "price" not in result.out


@pytest.mark.parametrize("source", ["literal", "environment", ".env"])
def test_a_key_is_never_printed_logged_saved_or_shown_to_the_model(project, server, source):
    project.configure(top="logging: true", key=KEY if source == "literal" else "${THE_KEY}")
    project.put(".env", f"THE_KEY={KEY}\n")
    project.env |= {"THE_KEY": KEY} if source == "environment" else {}
    looks = [bash("env; cat .env"), read(".env"), read(".codehamr/config.yaml")]
    result = project.run(looks, refusal(401, f"Incorrect key: {KEY}"))
    kept = [path.read_text() for path in project.dir.glob(".codehamr/**/*.*") if path.name != "config.yaml"]
    assert server.hits[-1].headers["Authorization"] == f"Bearer {KEY}"
    assert KEY not in "".join([result.out, result.err, flat(server.requests[-1]), *kept])


@pytest.mark.parametrize("rewrite", [lambda text: write(".env", text), lambda text: bash(f"echo '{text}' > .env")])
def test_a_hidden_key_is_not_written_over_the_real_one(project, rewrite):
    project.configure(key="${THE_KEY}")
    project.put(".env", f"THE_KEY={KEY}\n")
    project.run(read(".env"), lambda request: rewrite(request["input"][-1]["output"][2:] + "\nB=1\n"), GIVE_UP)
    assert KEY.encode() in project.get(".env")


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_proxy_is_not_used_for_this_machine(project, server, host):
    project.configure(url=f"http://{host}:{server.server_port}")
    with ModelServer() as proxy:
        project.env |= dict.fromkeys(("http_proxy", "HTTP_PROXY", "all_proxy"), proxy.url)
        assert (project.run(ANSWER).code, proxy.hits) == (0, [])


def test_other_hosts_are_reached_through_the_proxy(project, server):
    project.configure(url="http://model.invalid:8000")
    project.env["http_proxy"] = server.url
    assert project.run(ANSWER).code == 0
    assert server.hits[-1].path == "http://model.invalid:8000/v1/responses"


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
@pytest.mark.parametrize(
    ("name", "trusted", "works"),
    [("IP:127.0.0.1", True, True), ("IP:127.0.0.1", False, False), ("DNS:model.invalid", True, False)],
)
def test_a_certificate_must_be_trusted_and_match_the_host(project, name, trusted, works):
    certificate, key = project.base / "certificate.pem", project.base / "key.pem"
    request = f"req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName={name}"
    project.sh(f"openssl {request} -keyout {key} -out {certificate} 2>&1")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    project.env |= {"SSL_CERT_FILE": str(certificate)} if trusted else {}
    with ModelServer(tls=context) as secure:
        project.configure(url=secure.url)
        result = project.run()
    assert (result.code == 0, bool(secure.hits)) == (works, works)
    assert works or "SSL_CERT_FILE" in result.verdict["reason"]


@pytest.mark.parametrize("original", ["/users/lib", None])
def test_a_frozen_build_gives_commands_the_users_library_path(project, server, original):
    project.env |= {"LD_LIBRARY_PATH": "/bundle"} | ({"LD_LIBRARY_PATH_ORIG": original} if original else {})
    server.script(bash("echo path=${LD_LIBRARY_PATH-unset}"), ANSWER)
    command = [sys.executable, "-c", f"import sys; sys.frozen = True; {LAUNCH}", "--yolo", "-p", "hi"]
    subprocess.run(command, cwd=project.dir, env=project.env, input=b"", capture_output=True, check=True)
    assert f"path={original or 'unset'}" in project.results[0]


@pytest.mark.parametrize(("key", "inferences"), [(KEY, 1), ("", 0)])
def test_an_interactive_start_spends_one_tiny_request_only_on_a_key(project, server, key, inferences):
    project.configure(key=key)
    with project.start(flags="--yolo", prompt="", stdin=subprocess.PIPE) as process:
        wait_until(lambda: any(hit.path.endswith("/responses" if key else "/models") for hit in server.hits))
        process.communicate(b"", timeout=30)
    assert [len(hit.body) < 500 for hit in server.hits if hit.method == "POST"] == [True] * inferences
    assert not server.requests


def test_ollama_is_kept_loaded_while_the_user_is_asked(project, server):
    server.pages["/api/ps"] = {"models": [{"name": "scripted:latest", "context_length": 32768}]}
    server.pages["/api/generate"] = {"done": True}
    with project.start(FIX, GIVE_UP, flags="", stdin=subprocess.PIPE) as process:
        wait_until(lambda: server.requests)
        asked = len(server.hits)
        reminders = wait_until(lambda: [hit for hit in server.hits[asked:] if hit.path == "/api/generate"], 90)
        process.communicate(b"y\n", timeout=30)
    assert json.loads(reminders[0].body) == {"model": "scripted"}
