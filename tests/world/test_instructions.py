"""Which AGENTS.md files join the system prompt."""

import time

import pytest

import codehamr


def instructions(events=None):
    return codehamr.instructions_for(codehamr.Places(), "", ([] if events is None else events).append)


def test_agents_files_join_from_general_to_particular(here, monkeypatch):
    inner = here.dir / "größe 大小"
    here.sh("git init -q")
    here.put("../settings/AGENTS.md", "The user's rule.")
    here.put("../AGENTS.md", "A stranger's rule.")
    here.put("AGENTS.md", "\ufeffThe repository's rule.\r\nIts second line.\r\n")
    here.put(inner / "AGENTS.md", "The project's rule: 大小.")
    here.put(inner / "deeper/AGENTS.md", "A deeper rule.")
    monkeypatch.chdir(inner)
    days = {time.strftime("%Y-%m-%d", time.gmtime(time.time() + hours * 3600)) for hours in (-24, 0, 24)}
    text = instructions()
    places = [text.index(rule) for rule in ("user's rule", "repository's rule.\nIts", "project's rule: 大小")]
    assert places == sorted(places)
    assert str(inner) in text
    assert any(day in text for day in days)
    assert [word for word in ("stranger", "deeper rule", "\ufeff") if word in text] == []


def test_an_agents_file_is_read_once_and_may_be_a_link_inside_the_project(here):
    here.put("docs/rules.md", "The only rule.")
    (here.dir / "AGENTS.md").symlink_to("docs/rules.md")
    assert instructions().count("The only rule.") == 1


@pytest.mark.parametrize("target", ["../private.txt", ".env", ".codehamr/history"])
def test_a_linked_agents_file_sends_nothing_that_a_read_would_ask_about(here, target):
    here.put(target, "the combination is 4711")
    (here.dir / "AGENTS.md").symlink_to(target)
    events = []
    assert "combination" not in instructions(events)
    assert "AGENTS.md" in events[0].text


@pytest.mark.parametrize("encoding", ["utf-16", "latin-1"])
def test_an_agents_file_in_another_encoding_is_named_and_left_out(here, encoding):
    here.put("AGENTS.md", "Größe".encode(encoding))
    events = []
    assert "AGENTS.md" not in instructions(events)
    assert "AGENTS.md" in events[0].text and "UTF-8" in events[0].text
