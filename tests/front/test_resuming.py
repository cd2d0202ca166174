"""Getting back to a session: the hint at exit, --session, --resume and /resume."""

import json
import os
import re

import pytest

from project import ANSWER, CLAIM, FIX, GIVE_UP, GREEN, RUN_TEST, TEST
from screen import Screen, prompts

WHICH = "Which session?"


def hint_in(text):
    """The options that the hint at exit gives."""
    return re.search(r"codehamr (--session \S+)", text)[1]


def test_the_hint_at_exit_leads_back_to_that_session_past_a_newer_one(project, server):
    with Screen(project, ANSWER) as screen:
        screen.turn("mine")
        screen.enter("/exit")
        assert screen.see_exit() == 0
        screen.assert_restored()
        hint = hint_in(screen.text)
    project.run(ANSWER, prompt="a one-off")
    with Screen(project, flags=hint) as screen:
        screen.see_verdict()
        screen.turn("more")
        assert hint_in(screen.quit()) == hint
    project.run(ANSWER, flags=f"-p {hint}", prompt="headless")
    assert prompts(server.requests[-1]) == ["mine", "more", "headless"]


def test_a_session_without_a_prompt_leaves_no_hint_and_hides_no_other(project, server):
    project.run(ANSWER, prompt="mine")
    assert "--session" not in project.run(flags="--yolo", prompt="", typed="/help\n!ls\n").out
    project.run(ANSWER, flags="-p --resume", prompt="more")
    assert prompts(server.requests[-1]) == ["mine", "more"]


def test_an_unknown_session_is_an_error_that_names_the_latest(project, server):
    known = hint_in(project.run(ANSWER, flags="", typed="").out).split()[1]
    result = project.run(flags="-p --session nope")
    assert result.code == 1 and "nope" in result.err and known in result.err
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("steps", "word", "details"),
    [
        ([FIX, RUN_TEST, CLAIM], "VERIFIED", [TEST, GREEN, "shop.py +1 -1"]),
        ([FIX, GIVE_UP], "UNVERIFIED", ["I cannot check this.", "/undo"]),
    ],
)
def test_a_resumed_session_shows_its_last_prompt_and_verdict(project, steps, word, details):
    project.run(ANSWER, prompt="the older prompt")
    project.run(*steps, flags="--yolo -p --resume", prompt="the last prompt")
    with Screen(project, flags="--resume") as screen:
        screen.see("> the last prompt", *details)
        assert "the older prompt" not in screen.quit()
        assert screen.verdicts == [word]


def test_a_resumed_session_does_not_offer_to_undo_what_is_undone(project):
    assert "Undone" in project.run(FIX, GIVE_UP, flags="--yolo", typed="/undo\n").out
    shown = project.run(flags="--resume", prompt="", typed="").out
    assert "Fix total()." in shown and "/undo" not in shown


def test_a_damaged_verdict_is_left_out(project):
    project.run(ANSWER, prompt="earlier")
    [path] = project.dir.glob(".codehamr/sessions/*.jsonl")
    with path.open("a") as file:
        file.write(json.dumps({"type": "verdict", "status": "verified", "changed": 7}) + "\n")
    result = project.run(flags="--resume", prompt="", typed="")
    assert result.code == 0 and "> earlier" in result.out and "VERIFIED" not in result.out


@pytest.fixture
def two_sessions(project):
    project.run(FIX, RUN_TEST, CLAIM, prompt="Fix total() in the shop, " + "and be careful, " * 9)
    for path in project.dir.glob(".codehamr/sessions/*"):
        os.utime(path, (1e9, 1e9))
    project.run(ANSWER, prompt="Explain the tests")
    return project


def test_resume_lists_date_verdict_and_first_prompt_newest_first(two_sessions, server):
    with Screen(two_sessions, columns=80) as screen:
        screen.turn("the current one")
        screen.enter("/resume")
        screen.see_question(WHICH)
        listing = screen.text.partition("> /resume")[2].partition(WHICH)[0].strip().splitlines()
        screen.enter("2")
        assert screen.see_verdict(2) == "VERIFIED"
        screen.turn("more")
    assert prompts(server.requests[-1])[0].startswith("Fix total()")
    assert prompts(server.requests[-1])[1:] == ["more"]
    assert re.fullmatch(r"1 +\d{4}-\d\d-\d\d .* unchanged +Explain the tests", listing[0])
    assert re.fullmatch(r" +2 +2001-09-0\d .* verified +Fix total\(\).*", listing[1])
    assert len(listing) == 2, "each session has one row"


def test_resume_with_a_query_opens_a_sole_match_with_its_undo(two_sessions):
    result = two_sessions.run(flags="", prompt="", typed="/resume FIX shop\n/undo\n")
    assert WHICH not in result.out and "VERIFIED" in result.out
    assert b"price + count" in two_sessions.get("shop.py")


def test_resume_can_be_left_without_a_choice(two_sessions, server):
    result = two_sessions.run(ANSWER, flags="", prompt="mine", typed="/resume nothing\n\nmore\n")
    assert "No session matches" in result.out
    assert prompts(server.requests[-1]) == ["mine", "more"]


def test_resume_says_when_there_is_no_other_session(project):
    assert "no other session" in project.run(ANSWER, flags="", typed="/resume\n").out
