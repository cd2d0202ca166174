"""Prefill, the warm-up and the cost of a note, from a real llama-server's own token counts."""

from statistics import median

from server import say

from . import alternation, report, script
from .relay import PATIENCE, Relay
from .terminal import Terminal
from .workspace import DONE, TASK, Workspace

WINDOWS_LONG = 3
CALLS_BEFORE_THE_NOTE = 8
MOST_FOR_A_NOTE = 1000  # tokens


def floor(counts):
    """The first request plus each step's growth. A shrink hides its step's growth, which is taken to be the mean."""
    grown = [new.tokens - old.tokens for old, new in zip(counts, counts[1:]) if new.text.startswith(old.text)]
    return counts[0].tokens + round(sum(grown) / max(len(grown), 1) * (len(counts) - 1))


def conversation(space, options):
    relay = space.server
    most = WINDOWS_LONG * relay.window * 8 // (script.THOUGHT_SIZE + script.COMMENT_SIZE)
    calls = iter(script.looking(space, script.outputs(most, options.size, options.seed)).steps)

    def step(_):
        report.progress(f"step {len(relay.counts)}: {relay.counts[-1].tokens} tokens, {relay.counts[-1].cached} cached")
        return next(calls, DONE) if floor(relay.counts) < WINDOWS_LONG * relay.window else DONE

    relay.go_cold()
    space.run(step, options=["--max-steps", str(most + 2)], timeout=PATIENCE, exact=False)
    counts = relay.counts
    cost = sum(count.tokens - count.cached for count in counts)
    report.heading(f"Prefill in a window of {relay.window:,}", f"codehamr {space.program.name}")
    report.line("Requests", len(counts))
    report.line("Shrinks", sum(not new.text.startswith(old.text) for old, new in zip(counts, counts[1:])))
    report.line("Tokens prefilled: input less cached", cost)
    report.line("Floor, tokens", floor(counts))
    report.line("Prefill over the floor", cost / floor(counts))
    report.line("Mean window in use, %", 100 * sum(count.tokens for count in counts) / len(counts) / relay.window)
    report.line("Requests refused", relay.refused)
    report.line("Task in every request", all(TASK in count.text for count in counts))
    return True


def first_token(space, patient):
    """Type the prompt and press Enter: at once, or when the warm-up is done."""
    relay = space.server
    relay.go_cold()
    relay.script(say("Here it comes."))
    with Terminal(space) as terminal:
        terminal.raw()
        terminal.pause(0.5)
        if patient:
            terminal.type(TASK)
            terminal.expect(lambda: relay.counts, "a warm-up", timeout=300)
            terminal.pause(0.1)
        entered = terminal.type("\r" if patient else f"{TASK}\r")
        seconds = terminal.wait("Here it comes", timeout=300) - entered
    real = next(count for count in relay.counts if not count.warm_up)
    warm_ups = sum(count.warm_up for count in relay.counts)
    return {"s": seconds, "tokens": real.tokens, "cached": real.cached, "warm-ups": warm_ups}


def warm_up(space, options):
    samples = [(first_token(space, False), first_token(space, True)) for _ in range(options.samples)]
    title = f"First prompt, cold cache, codehamr {space.program.name}"
    report.heading(title, "Enter to first token, s", "Input tokens", "Cached", "Warm-ups sent")
    for label, taken in zip(("Enter at once", "Enter after the warm-up"), zip(*samples)):
        report.line(label, *report.summarise(taken).values())
    return True


def note(space, options):
    """One note, late in a turn of median results that is short enough never to be shrunk."""
    relay = space.server
    relay.require_template("thinking.jinja")
    texts = script.outputs(CALLS_BEFORE_THE_NOTE, (script.MEDIAN_RESULT, script.MEDIAN_RESULT), options.seed)
    turn = script.fixing(space, texts, claims_after=[len(texts)])
    relay.go_cold()
    space.run(*turn.steps, timeout=PATIENCE)
    counts = [count for count in relay.counts if not count.warm_up]
    costs = [count.tokens - count.cached for count in counts]
    [claim] = turn.claims
    holds = costs[claim + 1] < MOST_FOR_A_NOTE
    report.heading("A note, when the template drops earlier thoughts", f"codehamr {space.program.name}")
    report.line("The turn before it, tokens", counts[claim].tokens)
    report.line("Read for an ordinary step, tokens", round(median(costs[1 : claim + 1])))
    report.line("Read for the note, tokens", costs[claim + 1])
    report.line(f"Under {MOST_FOR_A_NOTE:,}", report.verdict(holds))
    return holds


ROWS = {"prefill": conversation, "warm-up": warm_up, "note": note, "alternation": alternation.table}
ANY_TEMPLATE = ("prefill", "warm-up")


def main(options, program):
    with Workspace(program, server=Relay(options.url), model=options.model) as space:
        return all([ROWS[word](space, options) for word in options.rows])
