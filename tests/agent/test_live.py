"""One run against a real provider. It is skipped unless CODEHAMR_LIVE is PROJECT:PROFILE.

The profile and its key are read from that project. The turn itself runs read-only in a scratch folder.
"""

import os
import shutil
from pathlib import Path

import pytest

from codehamr import Agent, Call, Delta, Health, Mode, Notice, Options, Result, Status, Stream

PROJECT, _, PROFILE = os.environ.get("CODEHAMR_LIVE", "").rpartition(":")
WORD = "marmalade"


def agree(_question):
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
    options = Options("", True, "", PROFILE, None, Mode.READONLY, max_steps=6, update=False)
    events = []
    agent = Agent(options, events.append, agree)
    assert agent.server.profile.name == PROFILE

    agent.server.probe()
    assert agent.server.health is Health.FINE

    verdict = agent.turn('Read the file "./notes.txt"')
    assert verdict.status is not Status.ERROR, verdict.reason
    assert Call("read_file", "notes.txt") in events
    assert not any("as text" in event.text for event in events if isinstance(event, Notice))
    later = events[list(map(type, events)).index(Result) :]
    streamed = [event.text for event in later if isinstance(event, Delta) and event.stream is Stream.TEXT]
    assert len(streamed) > 1
    assert WORD in "".join(streamed).lower()
