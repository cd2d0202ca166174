"""The line mode: on a dumb terminal, without curses, and through pipes."""

import sys

from project import ANSWER, CLAIM, FIX, GIVE_UP, LAUNCH, RUN_TEST
from screen import ENTER, Screen, ctrl, held, prompts
from server import bash, say, think

PROMPT = r"^>\s*\Z"


def line(screen, text, then):
    screen.send(text, ENTER)
    screen.see(then)


def test_a_dumb_terminal_gets_a_whole_turn_without_escape_sequences(project):
    steps = [think("Hm."), FIX], RUN_TEST, say(CLAIM["content"][0]["text"] + "\n\x1b[2J")
    with Screen(project, *steps, ready=">", TERM="dumb") as screen:
        assert screen.modes == screen.first_modes
        line(screen, "Fix total().", "shop.py? [y]es")
        screen.see("Hm.", "price * count")
        line(screen, "y", "Run this?")
        line(screen, "y", "✓ VERIFIED")
        screen.see_row(PROMPT)
        screen.send(ctrl("d"))
        assert screen.see_exit() == 0
        assert b"\x1b" not in screen.raw


def test_without_curses_the_line_mode_is_used(project):
    program = [sys.executable, "-c", f"import sys; sys.modules['curses'] = None; {LAUNCH}"]
    with Screen(project, ANSWER, ready=">", program=program) as screen:
        line(screen, "go", "It adds them.")
        assert b"\x1b" not in screen.raw


def test_ctrl_c_cancels_a_turn_and_again_quits(project, server):
    with Screen(project, held()[0], ready=">", TERM="dumb") as screen:
        screen.send("go", ENTER)
        screen.until(lambda: server.requests)
        screen.send(ctrl("c"))
        screen.see("cancelled")
        screen.see_row(PROMPT)
        screen.send(ctrl("c"))
        assert screen.see_exit() == 0


def test_a_line_typed_before_a_question_does_not_answer_it(project, server):
    reply, release = held(bash("touch made"))
    with Screen(project, reply, GIVE_UP, ready=">", TERM="dumb") as screen:
        screen.send("go", ENTER)
        screen.until(lambda: server.requests)
        screen.send("yes", ENTER)
        screen.see_row("^yes$")
        release.set()
        screen.see("Run this?")
        line(screen, "n", "UNVERIFIED")
    assert not (project.dir / "made").exists()


def test_the_rest_of_a_line_that_was_under_way_does_not_answer(project, server):
    reply, release = held(bash("touch made"))
    with Screen(project, reply, GIVE_UP, ready=">", TERM="dumb") as screen:
        screen.send("go", ENTER)
        screen.until(lambda: server.requests)
        screen.send("then delete th")
        screen.see("then delete th")
        release.set()
        screen.see("What you were typing is dropped")
        line(screen, "e", "Run this?")
        line(screen, "n", "UNVERIFIED")
    assert not (project.dir / "made").exists()


def test_words_that_are_no_answer_bring_the_question_again(project):
    with Screen(project, bash("touch made"), GIVE_UP, ready=">", TERM="dumb") as screen:
        line(screen, "go", "Run this?")
        screen.send("yesterday", ENTER)
        screen.until(lambda: screen.text.count("Run this?") == 2)
        assert not (project.dir / "made").exists()
        line(screen, "y", "UNVERIFIED")
    assert (project.dir / "made").exists()


def test_piped_lines_are_prompts_and_commands_until_the_input_ends(project):
    result = project.run(ANSWER, flags="", prompt="first", typed="second\n\n/cost\n/clear\nthird")
    assert result.code == 0
    assert [prompts(request) for request in project.server.requests] == [["first"], ["first", "second"], ["third"]]
    assert (result.out.count("It adds them.\n"), result.out.count("unchanged")) == (3, 3)
    assert "tokens in" in result.out
    assert "\x1b" not in result.out


def test_exit_leaves_the_remaining_lines_unsent(project):
    assert project.run(flags="", prompt="", typed="/exit\nnever\n").code == 0
    assert not project.server.requests


def test_piped_lines_answer_questions(project):
    steps = bash("touch yes"), bash("touch no"), GIVE_UP
    project.run(*steps, flags="", prompt="", typed="go\ny\nn not that one\n")
    assert (project.dir / "yes").exists() and not (project.dir / "no").exists()
    assert "not that one" in project.results[1]


def test_piped_data_approves_nothing(project):
    result = project.run(bash("touch made"), bash("touch made too"), ANSWER, flags="", typed="diff --git a b\ne\ny\n")
    assert "add -p" in result.out
    assert not (project.dir / "made").exists()


def test_a_question_after_the_input_ended_is_a_denial(project):
    result = project.run(bash("touch made"), ANSWER, flags="", prompt="", typed="go\n")
    assert "UNVERIFIED" in result.out and "--yolo" in result.out
    assert not (project.dir / "made").exists()


def test_piped_input_is_never_taken_for_a_choice_of_model(project):
    project.server.pages["/v1/models"] = {"data": [{"id": "another"}]}
    project.run(ANSWER, flags="", prompt="", typed="1\n")
    assert [(request["model"], prompts(request)) for request in project.server.requests] == [("scripted", ["1"])]
