"""`!COMMAND`: when it runs unasked, and what the user and the model see of it."""

import pytest

from project import ANSWER
from screen import END, ENTER, UP, Screen, ctrl, held, pasted, posted, prompts
from server import bash

RUN = "Run this?"


def made(project):
    return (project.dir / "made").exists()


def test_a_typed_command_runs_unasked_and_the_model_sees_it_with_the_next_prompt(project, server):
    with Screen(project, ANSWER) as screen:
        screen.enter("!seq -f 'row %g.' 12; exit 3")
        screen.see(*(f"row {number}." for number in range(1, 13)), "exit status 3")
        assert not posted(server) and not screen.verdicts
        screen.turn("why?")
        screen.turn("and then?")
        assert RUN not in screen.quit()
    first, second = prompts(server.requests[-1])
    assert all(part in first for part in ("seq -f 'row %g.' 12", "row 12.", "exit status 3", "why?"))
    assert second == "and then?"


def test_what_it_changes_is_the_users_and_asks_for_no_receipt(project):
    with Screen(project, bash("ls"), ANSWER, flags="--yolo") as screen:
        screen.turn("one")
        screen.enter("!echo '# mine' >> shop.py")
        project.server.script(bash("ls"), ANSWER)
        assert screen.turn("two") == "unchanged"
        screen.enter("/undo")
        screen.see_row("^! ")
    assert project.get("shop.py").endswith(b"# mine\n")


def test_a_typed_command_grants_the_model_nothing(project):
    with Screen(project, bash("mkdir -p made")) as screen:
        screen.enter("!mkdir -p made")
        screen.see("exit status 0")
        screen.enter("go")
        screen.see_question(RUN)


def test_one_typed_during_a_turn_waits_for_its_end_and_steers_nothing(project, server):
    reply, release = held()
    with Screen(project, reply) as screen:
        screen.enter("go")
        screen.until(lambda: server.requests)
        screen.enter("!touch made")
        screen.send(ENTER, END, "x")  # Enter and text alone would be a paste
        screen.see_draft("x|")
        assert "queued: !touch made" in screen.live and not made(project)
        release.set()
        screen.see("exit status 0")
    assert made(project) and len(server.requests) == 1


def test_ctrl_c_stops_it_and_the_session_goes_on(project, server):
    with Screen(project, ANSWER) as screen:
        screen.enter("!echo $((6 * 7)) up; sleep 60; touch made")
        screen.see("42 up", "running a command")
        screen.send(ctrl("c"))
        screen.until(lambda: "running a command" not in screen.text and screen.draft == "|")
        assert screen.turn("go") == "unchanged"
    assert "42 up" in prompts(server.requests[0])[0] and not made(project)


@pytest.mark.parametrize("answer", ["y", "n"])
def test_a_pasted_command_asks(project, server, answer):
    with Screen(project, ANSWER) as screen:
        screen.send(pasted("!touch made"), ENTER)
        screen.see_question(RUN)
        assert not made(project)
        screen.enter(answer)
        screen.turn("go")
        assert "find another way" not in screen.quit()  # those words are for a model
    assert made(project) == ("touch made" in prompts(server.requests[0])[0]) == (answer == "y")


def test_a_refused_command_does_not_come_back_from_the_history_as_typed(project):
    project.run(flags="", prompt="", typed="!touch made\nn\n")
    with Screen(project) as screen:
        screen.send(UP, ENTER, END, "/cost")
        screen.until(lambda: screen.draft == "/cost|" or RUN in screen.text)
        if screen.draft == "/cost|":
            screen.send(ENTER)
        screen.until(lambda: "tokens in" in screen.text or RUN in screen.text)
    assert not made(project)


def test_a_command_given_as_the_first_prompt_asks(project):
    with Screen(project, flags="'!touch made'", ready=RUN) as screen:
        screen.see_question(RUN)
        assert not made(project)
        screen.enter("y")
        screen.see("exit status 0")
    assert made(project)


@pytest.mark.parametrize(
    ("flags", "after", "runs"),
    [("", "y\n", True), ("", "n\n", False), ("", "", False), ("--yolo", "", True), ("--readonly", "y\n", False)],
    ids=["yes", "no", "no answer", "yolo", "readonly"],
)
def test_a_piped_command_is_gated_like_the_models(project, flags, after, runs):
    result = project.run(flags=flags, prompt="", typed=f"!touch made\n{after}")
    assert (result.code, made(project), RUN in result.out) == (0, runs, not flags)


def test_on_a_dumb_terminal_a_typed_command_runs_unasked(project):
    with Screen(project, ready=">", TERM="dumb") as screen:
        screen.send("!touch made", ENTER)
        screen.see("exit status 0")
    assert made(project)


def test_an_image_link_and_several_lines_are_prompts(project, server):
    texts = ["![shot](made.png); touch made", "!touch made\nis what I ran"]
    with Screen(project, ANSWER, flags="--yolo") as screen:
        for number, text in enumerate(texts, 1):
            screen.send(text, ENTER)
            screen.see_verdict(number)
    assert prompts(server.requests[-1]) == texts and not made(project)


def test_headless_it_is_only_a_prompt(project, server):
    project.run(ANSWER, prompt="!touch made")
    assert prompts(server.requests[0]) == ["!touch made"] and not made(project)
