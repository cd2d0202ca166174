"""The recorded output of real test runners in tests/runners, as the model would see it."""

import json
from collections import namedtuple
from pathlib import Path

import codehamr

FOLDER = Path(__file__).resolve().parents[1] / "runners"

Recording = namedtuple("Recording", "output command status passed failed errors skipped")


def cleaned(path):
    with path.open("rb", buffering=0) as file:
        capture = codehamr.Capture(file, codehamr.MIB)
        while capture.take(0):
            pass
    return capture.text()


RECORDINGS = {
    name.removesuffix(".txt"): Recording(cleaned(FOLDER / name), **facts)
    for name, facts in json.loads((FOLDER / "expected.json").read_text()).items()
}
