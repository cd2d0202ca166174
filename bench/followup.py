"""What a second prompt costs. It makes the template drop the first turn's thoughts, so that turn is read again."""

from . import Failure, script
from .prefill import Slot
from .terminal import Terminal
from .workspace import DONE, TASK

CALLS = 30  # a turn of about 20,000 tokens
PROMPT = "Now say which release brought the fault in."
TYPING_SECONDS = 2


def require_history(space, turn, slot):
    if PROMPT not in slot.cached or turn.printed["step_0"][:100] not in slot.cached:
        raise Failure(f"{space.program.name} did not send the second prompt after the first turn")


def resumed(space, turn):
    """Tokens read for a prompt that comes with no warning, in a headless run that resumes the session."""
    slot = Slot()
    space.run(*turn.steps, observer=slot)
    before = len(slot.costs)
    space.run(DONE, command=space.program.resuming(PROMPT), observer=slot)
    require_history(space, turn, slot)
    return sum(slot.costs[before:])


def typed(space, turn):
    """Tokens read while the prompt is typed in a terminal, and after Enter."""
    slot = Slot()
    space.server.script(*turn.steps, DONE, observer=slot)
    with Terminal(space, "--yolo", TASK) as terminal:
        terminal.wait(script.LOOKED, timeout=60)
        terminal.pause(0.5)
        before = len(slot.costs)
        for key in PROMPT:
            terminal.type(key)
            terminal.pause(TYPING_SECONDS / len(PROMPT))
        entered = len(slot.costs)
        terminal.type("\r")
        terminal.expect(lambda: len(space.server.arrived) > len(turn.steps), "the second prompt's request")
    require_history(space, turn, slot)
    return sum(slot.costs[before:entered]), sum(slot.costs[entered:])


def measure(space, options):
    turn = script.looking(space, script.outputs(CALLS, options.size, options.seed))
    figures = {"resumed": resumed(space, turn), "typing": None, "entered": None}
    if space.program.has_warm_up:
        figures["typing"], figures["entered"] = typed(space, turn)
    return figures
