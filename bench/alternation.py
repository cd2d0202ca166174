"""Whether a session goes on after a turn was cut short, on a real server whose template demands alternation."""

import threading
import urllib.error

from server import Reply, bash, say

from . import Failure, report
from .interactive import CTRL_C
from .terminal import Terminal
from .workspace import TASK

PROMPT = "Leave that, and say hello."
ANSWER = "Hello again"
SECONDS = 300


def require_strictness(relay):
    """A server that merged the messages before its template saw them would pass every case."""
    prompt = {"type": "message", "role": "user", "content": PROMPT}
    try:
        relay.fetch("/v1/responses", {"input": [prompt, prompt], "max_output_tokens": 1})
    except urllib.error.HTTPError as error:
        if b"must alternate" in error.read():
            return
    raise Failure("the server did not refuse two user messages in a row")


def reach_the_step(terminal, relay):
    terminal.expect(lambda: relay.arrived, "a request", SECONDS)
    terminal.pause(0.5)


def prompt_again(terminal, relay):
    """True if the next prompt is answered, with the first one still in its request and no request refused."""
    terminal.type(PROMPT)
    terminal.pause(0.5)
    terminal.type("\r")
    terminal.expect(lambda: relay.refused or terminal.shows(ANSWER), "an answer or a refusal", SECONDS)
    return not relay.refused and any(TASK in count.text and PROMPT in count.text for count in relay.counts)


def cancelled(space):
    with Terminal(space, "--yolo", TASK) as terminal:
        reach_the_step(terminal, space.server)
        terminal.type(CTRL_C)
        terminal.wait("cancelled")
        terminal.pause(0.2)
        return prompt_again(terminal, space.server)


def killed(space):
    with Terminal(space, "--yolo", TASK) as terminal:
        reach_the_step(terminal, space.server)
    with Terminal(space, "--yolo", "--resume") as terminal:
        terminal.raw()
        terminal.pause(1)
        return prompt_again(terminal, space.server)


def table(space, _):
    """True if the session goes on in every case."""
    relay = space.server
    relay.require_template("alternating.jinja")
    require_strictness(relay)
    release = threading.Event()
    cases = {
        "Ctrl+C before the reply": (cancelled, Reply([], hold=release)),
        "Ctrl+C while a command runs": (cancelled, bash("sleep 30")),
        "Killed before the reply, then resumed": (killed, Reply([], hold=release)),
        "Killed while a command runs, then resumed": (killed, bash("sleep 30")),
    }
    report.heading(f"Strict alternation, codehamr {space.program.name}", "Requests refused", "The session goes on")
    survived = []
    try:
        for label, (interrupt, step) in cases.items():
            relay.go_cold()
            relay.script(step, say(f"{ANSWER}."))
            survived.append(interrupt(space))
            report.line(label, relay.refused, report.verdict(survived[-1]))
    finally:
        release.set()
    return all(survived)
