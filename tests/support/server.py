"""A scripted Responses API server on loopback, for the tests, the smoke test and the benchmark. Standard library only.

A script is a list of steps, one for each inference request; the last one repeats. A step is an output item, a list of
items, a `Reply`, or a function from the request to one of those.
"""

import itertools
import json
import sys
import threading
import time
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

Hit = namedtuple("Hit", "method path headers body")
serial = itertools.count(1)


class Reply:
    """An HTTP answer. Among the pieces, a number is a pause in seconds and an Event is waited for."""

    def __init__(self, pieces, status=200, headers=None, hold=None):
        self.pieces, self.status, self.hold = pieces, status, hold  # `hold` delays even the headers
        self.headers = {"Content-Type": "text/event-stream"} if headers is None else headers


def say(text):
    return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}


def think(text):
    return {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": text}]}


def call(tool, raw=None, **arguments):
    return {"type": "function_call", "name": tool, "arguments": json.dumps(arguments) if raw is None else raw}


def bash(command, **more):
    return call("bash", command=command, **more)


def read(path, **more):
    return call("read_file", path=path, **more)


def write(path, content):
    return call("write_file", path=path, content=content)


def edit(path, old, new):
    return call("edit_file", path=path, old_string=old, new_string=new)


def page(value, status=200, headers=None):
    return Reply([json.dumps(value).encode()], status, {"Content-Type": "application/json", **(headers or {})})


def refusal(status, message, headers=None):
    return page({"error": {"message": message}}, status, headers)


def frame(event):
    return f"event: {event.get('type', 'error')}\ndata: {json.dumps(event)}\n\n".encode()


def delta(text, kind="output_text"):
    return frame({"type": f"response.{kind}.delta", "delta": text})


def end(kind="completed", **response):
    return frame({"type": f"response.{kind}", "response": response})


def frames(*items, delta_size=24, **usage):
    """The server-sent events of one whole response."""
    streamed = {"message": "output_text", "reasoning": "reasoning_text", "function_call": "function_call_arguments"}
    events, output = [{"type": "response.created", "response": {"id": "resp", "output": []}}], []
    for index, given in enumerate(items):
        item = {"id": f"item_{next(serial)}", "status": "completed", **given}
        if item["type"] == "function_call":
            item.setdefault("call_id", f"call_{next(serial)}")
            text, opened = item["arguments"], {**item, "arguments": ""}
        else:
            text, opened = "".join(part["text"] for part in item.get("content", [])), {**item, "content": []}
        place = {"output_index": index, "item_id": item["id"], "content_index": 0}
        events.append({"type": "response.output_item.added", **place, "item": opened})
        for start in range(0, len(text), delta_size):
            piece = text[start : start + delta_size]
            events.append({"type": f"response.{streamed[item['type']]}.delta", **place, "delta": piece})
        events.append({"type": "response.output_item.done", **place, "item": item})
        output.append(item)
    done = {"id": "resp", "status": "completed", "output": output, "usage": usage}
    return [frame(event) for event in [*events, {"type": "response.completed", "response": done}]]


def capped(*items):
    """A response that used up the output cap, and says "completed" as local servers do."""
    return lambda request: Reply([b"".join(frames(*items, output_tokens=request["max_output_tokens"]))])


def flat(request):
    """A request as a prompt cache meets it: instructions, tools, then each item."""
    parts = [request.get("instructions"), request.get("tools"), *request["input"]]
    return "\n".join(json.dumps(part, ensure_ascii=False) for part in parts)


def outputs(request):
    return [item["output"] for item in request["input"] if item.get("type") == "function_call_output"]


def rendered(request):
    """As `flat`, under a chat template that leaves out all reasoning before the latest user message."""
    items = request["input"]
    latest = max(at for at, item in enumerate(items) if item.get("role") == "user")
    return flat(request | {"input": [it for at, it in enumerate(items) if at > latest or it["type"] != "reasoning"]})


def alternates(request):
    """Whether user and assistant take turns, leaving out calls, the words beside them and their results."""
    kinds = [item.get("role") or item["type"] for item in request["input"] if item["type"] != "reasoning"]
    spoken = [kind for kind, after in zip(kinds, [*kinds[1:], ""]) if (kind, after) != ("assistant", "function_call")]
    roles = [kind for kind in spoken if kind in ("user", "assistant")]
    return all(role == ("user", "assistant")[at % 2] for at, role in enumerate(roles))


def objection(request):
    """What the strictest known server would refuse in this request, or None."""
    items, waiting, used = request["input"], set(), set()
    for position, item in enumerate(items):
        if item.get("type") == "function_call":
            if item["call_id"] in used:
                return f"call id {item['call_id']} is used twice"
            if not isinstance(json.loads(item["arguments"]), dict):
                return "arguments are not a JSON object"
            used.add(item["call_id"])
            waiting.add(item["call_id"])
        elif item.get("type") == "function_call_output":
            if item["call_id"] not in waiting:
                return f"output {item['call_id']} has no call"
            waiting.remove(item["call_id"])
        elif "role" in item and item.get("type") != "message":
            return "a message has no type"
        elif item.get("role") in ("system", "developer") and position:
            return "a late system message"
        elif item.get("role") == "user" and waiting:
            return "a user message stands between a call and its output"
    if waiting:
        return "a call has no output"
    if not any(item.get("role") == "user" for item in items) or items[-1].get("role") == "assistant":
        return "the input must hold a user message and not end with the assistant"
    if not alternates(request):
        return "user and assistant do not alternate"
    flat(request).encode()  # raises on a lone surrogate
    return None


class ModelServer(ThreadingHTTPServer):
    """Use as a context manager. `pages` maps other paths to a JSON value, a Reply or a function of the Hit."""

    daemon_threads = True

    def __init__(self, strict=True, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.strict, self.steps = strict, [say("ok")]
        self.hits, self.requests, self.faults = [], [], []
        self.pages = {"/v1/models": {"data": [{"id": "scripted"}]}}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def script(self, *steps):
        self.steps = list(steps)

    def be_ollama(self, parameters="", window=32_768):
        self.pages["/api/ps"] = {"models": [{"name": "scripted:latest", "context_length": window}]}
        self.pages["/api/show"] = {"parameters": parameters}
        self.pages["/api/generate"] = {"done": True}

    def reply_to(self, hit):
        if hit.method == "POST" and hit.path.endswith("/responses") and hit.path not in self.pages:
            return self.infer(json.loads(hit.body))
        found = self.pages.get(hit.path, refusal(404, "no such page"))
        found = found(hit) if callable(found) else found
        return found if isinstance(found, Reply) else page(found)

    def infer(self, request):
        if self.strict and (fault := objection(request)):
            self.faults.append(fault)
            return refusal(400, fault)
        if request.get("max_output_tokens", 17) <= 16:  # a probe or a warm-up takes no step; it shows in `hits`
            return Reply(frames(say("ok")))
        self.requests.append(request)
        step = self.steps.pop(0) if len(self.steps) > 1 else self.steps[0]
        step = step(request) if callable(step) else step
        if isinstance(step, Reply):
            return step
        items = step if isinstance(step, list) else [step]
        return Reply([b"".join(frames(*items, input_tokens=len(flat(request)) // 4, output_tokens=20))])

    def handle_error(self, *_):
        if not isinstance(sys.exc_info()[1], OSError):  # a client may hang up at any time
            self.faults.append(repr(sys.exc_info()[1]))


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_GET(self):
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:
            return
        hit = Hit(self.command, self.path, self.headers, body)
        self.server.hits.append(hit)
        reply = self.server.reply_to(hit)
        if reply.hold:
            reply.hold.wait(60)
        self.send_response(reply.status)
        for name, value in reply.headers.items():
            self.send_header(name, value)
        self.end_headers()
        for piece in reply.pieces:
            if isinstance(piece, bytes):
                self.wfile.write(piece)
            elif isinstance(piece, threading.Event):
                piece.wait(60)
            else:
                time.sleep(piece)

    do_POST = do_GET

    def log_message(self, *_):
        pass
