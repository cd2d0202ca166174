"""What the scripted model does in a long turn. The sizes are those of recorded runs of local coding models."""

import math
import random
from statistics import NormalDist

from server import say, think

from .model import prose
from .programs import save

# In characters. With results of 1,689 on average, a step comes to about 650 tokens.
THOUGHT_SIZE = 500
COMMENT_SIZE = 360  # brings a call to the length of a real one
MEDIAN_RESULT = 564
P90_RESULT = 3298
P99_RESULT = 19_546

SOURCE = "export.py"
FAULTY = "rows = 'old'\n"
TEST = "sh tests/test_export.sh"
SUMMARY = "3 passed in 0.01s"
LOOKED = "Nothing more to see."
RECEIPT = say(f"The last row is exported.\nReceipt: {SUMMARY}")


def plant_test(space):
    """A source file, and a test that passes once `old` in it has become `new`."""
    save(space.project / SOURCE, FAULTY)
    save(space.project / "tests/test_export.sh", f"grep -q new {SOURCE} && echo {SUMMARY}\n")


def real_size(share):
    """The size that this share of results stays under: log-normal, with a longer tail past the 90th percentile."""
    here, p90, p99 = map(NormalDist().inv_cdf, (share, 0.9, 0.99))
    if here <= p90:
        return math.ceil(MEDIAN_RESULT * (P90_RESULT / MEDIAN_RESULT) ** (here / p90))
    return math.ceil(P90_RESULT * (P99_RESULT / P90_RESULT) ** ((here - p90) / (p99 - p90)))


def outputs(count, sizes, seed):
    """Distinct texts with lengths from the range `sizes`, or else evenly spaced real ones in an order by the seed."""
    chance = random.Random(seed)
    if sizes:
        lengths = [chance.randint(*sizes) for _ in range(count)]
    else:
        lengths = [real_size((number + 0.5) / count) for number in range(count)]
        chance.shuffle(lengths)
    return [prose(length, f"{seed}/{number}") for number, length in enumerate(lengths)]


class Script:
    """The steps of one turn. Each opens with a thought."""

    def __init__(self, space):
        self.space = space
        self.steps = []
        self.thoughts = set()  # those that lead to a call
        self.printed = {}  # by call id
        self.claims = []  # the positions of the replies that must draw a note

    def add(self, item):
        thought = prose(THOUGHT_SIZE, f"thought {len(self.steps)}")
        self.steps.append([think(thought), item])
        return thought

    def run(self, command, prints=""):
        call_id = f"step_{len(self.steps)}"
        self.printed[call_id] = prints
        self.thoughts.add(self.add({**self.space.program.shell(command), "call_id": call_id}))

    def look(self, text):
        """A call that prints the text, which is kept outside the project."""
        name = f"{len(self.steps)}.txt"
        save(self.space.root / name, text)
        comment = prose(COMMENT_SIZE, name).replace("\n", " ")
        self.run(f"cat ../{name} # {comment}", text)

    def claim(self):
        """A final reply with no receipt. A program with no gate would end the turn here, so it is spared the reply."""
        if self.space.program.has_gate:
            self.claims.append(len(self.steps))
            self.add(say(f"Fixed after {len(self.steps)} steps. All tests pass."))


def looking(space, texts):
    """A turn that prints the texts and changes nothing."""
    script = Script(space)
    for text in texts:
        script.look(text)
    script.add(say(LOOKED))
    return script


def fixing(space, texts, claims_after):
    """A turn that edits, prints the texts and tests, in two steps more than there are texts.

    It claims too early to be done whenever the number of texts printed is among `claims_after`.
    """
    plant_test(space)
    script = Script(space)
    script.run(f"echo \"rows = 'new'\" > {SOURCE}")
    for number, text in enumerate(texts, 1):
        script.look(text)
        if number in claims_after:
            script.claim()
    script.run(TEST, SUMMARY)
    script.add(RECEIPT)
    return script
