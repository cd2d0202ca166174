"""What a conversation costs a server with one cache slot: each request, less what it shares with the one before."""

from statistics import mean

from . import script
from .model import SUMMARY_TOKENS, is_warm_up, serialise_item, text_of
from .workspace import TASK


def shared_prefix(one, other):
    low = 0
    high = min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        if one[low:middle] == other[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


class Slot:
    """Observes requests, and keeps the tokens read for each."""

    def __init__(self):
        self.cached = ""
        self.costs = []

    def __call__(self, request, text):
        self.costs.append((len(text) - shared_prefix(self.cached, text)) / 4)
        self.cached = text


class Ledger:
    """Observes the requests of a scripted turn.

    The floor is the first request plus each of the script's thoughts, calls and results once, as the program first
    sent it. So cutting a result short gains nothing, and a note, with the reply that it refuses, is all overhead.
    """

    def __init__(self, turn):
        self.turn = turn
        self.window = turn.space.window
        self.slot = Slot()
        self.floor = {}  # tokens by item
        self.sizes = []  # tokens in each task request
        self.costs = []  # and how many of them had to be read
        self.results = []  # and the characters of its results, which only a shrink lessens
        self.whole = set()
        self.over = 0
        self.summaries = 0
        self.task_kept = True

    def __call__(self, request, text):
        self.slot(request, text)
        self.over += len(text) / 4 > self.window
        if is_warm_up(request):
            return
        for item in request["input"]:
            if (key := self.key(item)) and key not in self.floor:
                self.floor[key] = len(serialise_item(item)) / 4
        if not request.get("tools"):
            self.summaries += 1
            return
        self.sizes.append(len(text) / 4)
        self.costs.append(self.slot.costs[-1])
        self.results.append(sum(len(text_of(item.get("output"))) for item in request["input"]))
        self.task_kept &= TASK in text
        self.whole.update(item["call_id"] for item in request["input"][-3:] if self.is_whole(item))

    def key(self, item):
        """What tells an item of the script from all others; None for one that the program made up."""
        if item.get("call_id") in self.turn.printed:
            return item["type"], item["call_id"]
        thought = text_of(item.get("content")) if item.get("type") == "reasoning" else None
        return ("reasoning", thought) if thought in self.turn.thoughts else None

    def is_whole(self, item):
        if item.get("type") != "function_call_output" or item["call_id"] not in self.turn.printed:
            return False
        return self.turn.printed[item["call_id"]] in text_of(item["output"])

    def note_costs(self):
        """A shrink that falls on a note's request is not the note's cost. It counts in the total all the same."""
        return [self.costs[at + 1] for at in self.turn.claims if self.results[at + 1] >= self.results[at]]

    def figures(self):
        floor = self.sizes[0] + sum(self.floor.values())
        return {
            "ratio": sum(self.slot.costs) / floor,
            "tokens": sum(self.slot.costs),
            "floor": floor,
            "note": max(self.note_costs(), default=None),
            "thoughts": sum(kind == "reasoning" for kind, _ in self.floor),
            "in use": 100 * mean(self.sizes) / self.window,
            "fullest": 100 * max(self.sizes) / self.window,
            "over": self.over,
            "whole": len(self.whole),
            "summary": self.summaries * SUMMARY_TOKENS,
            "task kept": self.task_kept,
        }


def measure(space, calls, sizes, seed, options=()):
    """A turn of this many calls, with a note after one third of them and after two thirds."""
    turn = script.fixing(space, script.outputs(calls - 2, sizes, seed), claims_after=(calls // 3, calls * 2 // 3))
    ledger = Ledger(turn)
    space.run(*turn.steps, observer=ledger, options=options, timeout=600)
    return ledger.figures()
