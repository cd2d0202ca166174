"""What a conversation costs a server with one cache slot: each request, less what it shares with the one before."""

import random
from statistics import mean

from .model import SUMMARY_TOKENS, is_warm_up, last_output, prose, serialise_item
from .workspace import DONE, TASK


def shared_prefix(one, other):
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    return low


def outputs(rounds, sizes, seed):
    """One distinct text for each round, with a length drawn from the range `sizes`."""
    chance = random.Random(seed)
    return [prose(chance.randint(*sizes), f"{seed}/{number}") for number in range(rounds)]


def printing(space, texts):
    """The calls that print these texts, which are kept outside the project."""
    for number, text in enumerate(texts):
        (space.root / f"{number}.txt").write_text(text)
    return [space.program.shell(f"cat ../{number}.txt") for number in range(len(texts))]


class Ledger:
    """Observes requests. The floor is the first one plus each call and result once, as the program first sent it."""

    def __init__(self, texts, window):
        self.texts, self.window = texts, window
        self.previous, self.seen, self.sizes = "", set(), []
        self.cost = self.floor = self.over = self.whole = self.summaries = self.without_task = self.rewrites = 0

    def __call__(self, request, text):
        shared = shared_prefix(self.previous, text)
        self.cost += len(text) - shared
        self.rewrites += shared < len(self.previous)
        self.previous = text
        self.over += len(text) / 4 > self.window
        if is_warm_up(request):
            return
        for item in request["input"]:
            if "call_id" in item and (item["type"], item["call_id"]) not in self.seen:
                self.seen.add((item["type"], item["call_id"]))
                self.floor += len(serialise_item(item))
        if not request.get("tools"):
            self.summaries += 1
            return
        if self.sizes:
            self.whole += self.texts[min(len(self.sizes), len(self.texts)) - 1] in last_output(request)
        else:
            self.floor += len(text)
        self.without_task += TASK not in text
        self.sizes.append(len(text) / 4)

    def figures(self):
        return {
            "ratio": self.cost / self.floor,
            "tokens": self.cost / 4,
            "floor": self.floor / 4,
            "in use": 100 * mean(self.sizes) / self.window,
            "fullest": 100 * max(self.sizes) / self.window,
            "over": self.over,
            "whole": self.whole,
            "summary": self.summaries * SUMMARY_TOKENS,
            "task kept": not self.without_task,
            "rewrites": self.rewrites,
        }


def measure(space, texts, options=()):
    ledger = Ledger(texts, space.window)
    space.run(*printing(space, texts), DONE, observer=ledger, options=options, timeout=600)
    return ledger.figures()
