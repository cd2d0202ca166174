"""One run against a real provider. It is skipped unless CODEHAMR_LIVE is PROJECT:PROFILE.

The profile and its key are read from that project. The turn itself runs read-only in a scratch folder.
"""

import argparse
import os
import shutil
from pathlib import Path

import pytest

from codehamr import Agent, Plain

PROJECT, _, PROFILE = os.environ.get("CODEHAMR_LIVE", "").rpartition(":")
WORD = "marmalade"


class Recorder(Plain):
    def __init__(self):
        super().__init__()
        self.events = []

    def emit(self, kind, **event):
        self.events.append((kind, event))
        super().emit(kind, **event)

    def ask(self, question, secret=False):
        return "y"  # only the profile's trust is asked about, and naming it in CODEHAMR_LIVE is the answer


@pytest.mark.skipif(not PROJECT, reason="CODEHAMR_LIVE=PROJECT:PROFILE runs a turn on a real provider")
def test_a_real_provider_activates_calls_a_tool_and_streams_the_answer(tmp_path, monkeypatch):
    (tmp_path / ".codehamr").mkdir()
    shutil.copy(Path(PROJECT, ".codehamr", "config.yaml"), tmp_path / ".codehamr")
    if Path(PROJECT, ".env").exists():
        shutil.copy(Path(PROJECT, ".env"), tmp_path)
    (tmp_path / "notes.txt").write_text(f"The secret word is {WORD}.\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CODEHAMR_HOME", str(tmp_path / "settings"))
    options = argparse.Namespace(
        model=PROFILE, check="", resume=False, yolo=False, readonly=True, print=True, max_steps=6
    )
    front = Recorder()
    agent = Agent(options, front.emit, front.ask)
    assert agent.client.profile.name == PROFILE

    agent.client.probe()
    assert not agent.client.lacks_model

    verdict = agent.turn('Read the file "./notes.txt"')
    kinds = [kind for kind, _ in front.events]
    assert verdict["status"] != "error", verdict["reason"]
    assert ("call", {"tool": "read_file", "text": "notes.txt"}) in front.events
    assert not any("came as text" in event["text"] for kind, event in front.events if kind == "notice")
    streamed = [event["text"] for kind, event in front.events[kinds.index("result") :] if kind == "text"]
    assert len(streamed) > 1
    assert WORD in "".join(streamed).lower()
