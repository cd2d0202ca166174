"""The prefill result and the warm-up, from a real llama-server's own token counts.

A proxy shows the server each request and then answers from the script, so nothing the model writes is ever run.
"""

import json
import os
import urllib.error
import urllib.request
from collections import namedtuple

from server import Reply, page, say

from . import Failure, prefill, report
from .model import TimedServer, is_warm_up, serialise
from .terminal import Terminal
from .workspace import DONE, TASK, Workspace

Count = namedtuple("Count", "tokens cached text warm_up")
ROWS = ("prefill", "warm-up")
WINDOWS_LONG = 3
PATIENCE = 3600  # seconds


class Proxy(TimedServer):
    """Forwards nothing until `go_cold`."""

    def __init__(self, url):
        super().__init__()
        self.upstream, self.salt, self.counts, self.refused = url.rstrip("/").removesuffix("/v1"), None, [], 0
        try:
            models = self.pages["/v1/models"] = json.loads(self.fetch("/v1/models"))
            self.window = models["data"][0]["meta"]["n_ctx"]
        except (OSError, ValueError, LookupError) as error:
            self.server_close()
            raise Failure(f"no llama-server answers at {url}: {error!r}") from error

    def fetch(self, path, body=None):
        request = urllib.request.Request(self.upstream + path, body, {"Content-Type": "application/json"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=PATIENCE) as response:
            return response.read()

    def go_cold(self):
        """Open every prompt with new text. Evicting is not enough: llama-server also keeps earlier prompts in RAM."""
        self.salt, self.counts, self.refused = f"{os.urandom(4).hex()}\n", [], 0

    def reply_to(self, hit):
        try:
            return super().reply_to(hit)
        except urllib.error.HTTPError as error:
            self.refused += 1
            return Reply([error.read()], error.code, {"Content-Type": "application/json"})
        except OSError as error:
            self.faults.append(f"the server went away: {error}")
            return page({"error": {"message": str(error)}}, 400)

    def count(self, request):
        if not self.salt:
            return super().count(request)
        limit = request["max_output_tokens"] if is_warm_up(request) else 1
        changes = {"instructions": self.salt + request.get("instructions", ""), "max_output_tokens": limit}
        answer = self.fetch("/v1/responses", json.dumps({**request, **changes, "stream": False}).encode())
        usage = json.loads(answer)["usage"]
        cached = usage["input_tokens_details"]["cached_tokens"]
        self.counts.append(Count(usage["input_tokens"], cached, serialise(request), is_warm_up(request)))
        return usage["input_tokens"]


def floor(counts):
    """The first request plus each step's growth. A shrink hides its step's growth, which is taken to be the mean."""
    grown = [new.tokens - old.tokens for old, new in zip(counts, counts[1:]) if new.text.startswith(old.text)]
    return counts[0].tokens + round(sum(grown) / max(len(grown), 1) * (len(counts) - 1))


def conversation(space, options):
    proxy = space.server
    most = WINDOWS_LONG * proxy.window * 8 // options.size[0] + 1
    calls = iter(prefill.printing(space, prefill.outputs(most, options.size, options.seed)))

    def step(_):
        report.progress(f"step {len(proxy.counts)}: {proxy.counts[-1].tokens} tokens, {proxy.counts[-1].cached} cached")
        return next(calls, DONE) if floor(proxy.counts) < WINDOWS_LONG * proxy.window else DONE

    proxy.go_cold()
    space.run(step, options=["--max-steps", str(most + 1)], timeout=PATIENCE, exact=False)
    counts = proxy.counts
    cost = sum(count.tokens - count.cached for count in counts)
    report.heading(f"Prefill in a window of {proxy.window:,}", f"codehamr {space.program.name}")
    report.line("Requests", len(counts))
    report.line("Shrinks", sum(not new.text.startswith(old.text) for old, new in zip(counts, counts[1:])))
    report.line("Tokens prefilled: input less cached", cost)
    report.line("Floor, tokens", floor(counts))
    report.line("Prefill over the floor", cost / floor(counts))
    report.line("Mean window in use, %", 100 * sum(count.tokens for count in counts) / len(counts) / proxy.window)
    report.line("Requests refused", proxy.refused)
    report.line("Task in every request", all(TASK in count.text for count in counts))


def first_token(space, patient):
    """Type the prompt and press Enter: at once, or when the warm-up is done."""
    proxy = space.server
    proxy.go_cold()
    proxy.script(say("Here it comes."))
    with Terminal(space) as terminal:
        terminal.raw()
        terminal.pause(0.5)
        if patient:
            terminal.type(TASK)
            terminal.expect(lambda: proxy.counts, "a warm-up", timeout=300)
            terminal.pause(0.1)
        entered = terminal.type("\r" if patient else f"{TASK}\r")
        seconds = terminal.wait("Here it comes", timeout=300) - entered
    real = next(count for count in proxy.counts if not count.warm_up)
    warm_ups = sum(count.warm_up for count in proxy.counts)
    return {"s": seconds, "tokens": real.tokens, "cached": real.cached, "warm-ups": warm_ups}


def warm_up(space, options):
    samples = [(first_token(space, False), first_token(space, True)) for _ in range(options.samples)]
    report.heading("First prompt, cold cache", "Enter to first token, s", "Input tokens", "Cached", "Warm-ups sent")
    for label, taken in zip(("Enter at once", "Enter after the warm-up"), zip(*samples)):
        report.line(label, *report.summarise(taken).values())


def main(options, program):
    with Workspace(program, server=Proxy(options.url), model=options.model) as space:
        for word in options.rows:
            {"prefill": conversation, "warm-up": warm_up}[word](space, options)
    return True
