"""The scripted server, with a clock and a token count. A token is four characters of the serialised request."""

import json
import random
import time

from server import ModelServer, Reply, frames, say

from .chunked import ChunkedHandler, chunked

MODEL = "local-30b"
SUMMARY_TOKENS = 600
WORDS = "the a of to in parser cache buffer socket thread index value error result module test line file path".split()


def prose(size, seed=0):
    """Exactly `size` characters in lines of words. Different seeds share no line."""
    chance, text = random.Random(seed), []
    for _ in range(size // 40 + 1):
        text.append(f"{chance.getrandbits(32):08x} {' '.join(chance.choices(WORDS, k=16))}\n")
    return "".join(text)[: size - 1] + "."


def text_of(content):
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content or [])


def serialise_item(item):
    if item.get("type") == "function_call":
        return f"call:{item['name']}{item['arguments']}\n"
    if item.get("type") == "function_call_output":
        return f"tool:{text_of(item['output'])}\n"
    return f"{item.get('role', item.get('type'))}:{text_of(item.get('content'))}\n"


def serialise(request):
    """The chat template: instructions, tool schemas as compact JSON, then each item's role and text.

    As the templates of many thinking models do, it leaves out all reasoning before the latest user message.
    """
    tools = json.dumps(request["tools"], separators=(",", ":"), ensure_ascii=False) if request.get("tools") else ""
    items = request["input"]
    prompt = max((place for place, item in enumerate(items) if item.get("role") == "user"), default=0)
    earlier = [item for item in items[:prompt] if item.get("type") != "reasoning"]
    return (request.get("instructions") or "") + tools + "".join(map(serialise_item, earlier + items[prompt:]))


def last_output(request):
    outputs = (item for item in reversed(request["input"]) if item.get("type") == "function_call_output")
    return text_of(next(outputs, {}).get("output"))


def is_warm_up(request):
    return (request.get("max_output_tokens") or 17) <= 16


def usage(read, written):
    written = min(written, 8000)  # a count at the client's output limit would mean that the reply was cut
    return {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}


class TimedServer(ModelServer):
    """Plays a script and notes when each task request `arrived` and when its reply was `answered`.

    A request without tools asks for a summary: it gets a fixed one, which never quotes the task, and takes no step.
    """

    def __init__(self):
        super().__init__(strict=False)
        self.RequestHandlerClass = ChunkedHandler
        self.pages["/v1/models"] = {"data": [{"id": MODEL}]}
        self.script(say("ok"))

    def script(self, *steps, observer=None):
        """`observer` is called with every inference request and its serialised text."""
        self.steps, self.observer = list(steps), observer
        self.arrived, self.answered, self.last_request = [], [], None

    def reply_to(self, hit):
        return chunked(self.answer(hit))

    def answer(self, hit):
        now = time.perf_counter()
        self.hits.clear()  # thousands of large requests would fill the memory
        if hit.method != "POST" or not hit.path.endswith("/responses"):
            return super().reply_to(hit)
        request = json.loads(hit.body)
        tokens = self.count(request)
        if is_warm_up(request):
            return Reply(self.events(say("ok"), tokens))
        if not request.get("tools"):
            return Reply(self.events(say(prose(SUMMARY_TOKENS * 4)), tokens))
        step = self.steps[min(len(self.arrived), len(self.steps) - 1)]
        self.last_request = request
        self.arrived.append(now)
        step = step(request) if callable(step) else step
        return step if isinstance(step, Reply) else Reply(self.stamped(self.events(step, tokens)))

    def count(self, request):
        text = serialise(request)
        if self.observer:
            self.observer(request, text)
        return len(text) // 4

    def events(self, step, tokens):
        items = step if isinstance(step, list) else [step]
        size = sum(len(serialise_item(item)) for item in items)
        return [b"".join(frames(*items, delta_size=max(24, size // 100), **usage(tokens, size // 4)))]

    def stamped(self, pieces):
        self.answered.append(time.perf_counter())  # before the single write: after it, the client may run first
        yield from pieces

    def gaps(self):
        """Seconds from each reply to the next task request."""
        return [asked - answered for answered, asked in zip(self.answered, self.arrived[1:])]


def deltas(count, ending):
    """The events of an answer in `count` deltas of five characters, or in one, that closes with `ending`."""
    text = prose(count * 5 - len(ending)) + ending if count > 1 else ending
    size = 5 if count > 1 else len(text)
    return frames(say(text), delta_size=size, **usage(1000, count))
