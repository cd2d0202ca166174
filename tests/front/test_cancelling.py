"""Each wait of a turn is named on the screen, and Ctrl+C or Esc ends it."""

import threading

import pytest

from project import ANSWER
from screen import ENTER, ESCAPE, LEFT, Screen, alt, ctrl, held, prompts
from server import Reply, bash, page, refusal, say, think, write

# The words on the screen, the model's first step, and the page that the server holds back.
WAITS = {
    "for the model list": ("asking the server", None, "/v1/models"),
    "for the model to load": ("loading the model", None, "/api/generate"),
    "before headers": ("reading the prompt", held()[0], None),
    "before the first token": ("reading the prompt", held(after=1)[0], None),
    "in reasoning": ("thinking", held(think("Let me see. " * 9), ANSWER, after=3)[0], None),
    "in text": ("writing", held(say("Well now. " * 9), after=3)[0], None),
    "in a call": ("writing .*(file|late.txt)", held(write("late.txt", "x" * 99), after=-1)[0], None),
    "in a command": ("running a command", bash("sleep 60; touch late.txt"), None),
    "before a retry": (".*again.*", refusal(429, "slow down", {"Retry-After": "100"}), None),
}


@pytest.mark.parametrize("wait", WAITS)
def test_each_wait_is_named_and_ctrl_c_ends_it_and_returns_the_queue(project, server, wait):
    words, step, slow_page = WAITS[wait]
    pages, release = dict(server.pages), threading.Event()
    if slow_page:
        server.pages |= {"/api/ps": {"models": []}, slow_page: Reply([b"{}"], hold=release)}
    steps = filter(None, [step, ANSWER])
    with Screen(project, *steps, flags="--yolo first") as screen:
        screen.see_row(rf"^\S {words} (\d+m)?\d+s\b")
        screen.until(lambda: server.requests or not step)
        screen.enter("second")
        screen.see("queued: second")
        screen.send(ctrl("c"))
        assert screen.see_verdict() == "cancelled"
        screen.see_draft("second|")
        server.pages = pages
        release.set()
        screen.send(ENTER)
        assert screen.see_verdict(2) == "unchanged"
        assert "queued" not in screen.quit()
    assert prompts(server.requests[-1])[-1] == "second"
    assert not (project.dir / "late.txt").exists()


def test_esc_cancels_a_command_and_returns_the_queue(project):
    command = bash("echo $((6 * 7)) up; sleep 60; touch late.txt")
    with Screen(project, command, ANSWER, flags="--yolo") as screen:
        screen.enter("first")
        screen.see("42 up")
        screen.enter("second")
        screen.send(ESCAPE)
        assert screen.see_verdict() == "cancelled"
        screen.see_draft("second|")
    assert not (project.dir / "late.txt").exists()


def test_esc_twice_cancels_and_does_not_quit(project, server):
    with Screen(project, held()[0], ANSWER) as screen:
        screen.enter("first")
        screen.until(lambda: server.requests)
        screen.send("\x1b[27u" * 2)
        assert screen.see_verdict() == "cancelled"
        assert screen.turn("second") == "unchanged"


def test_a_key_that_starts_with_escape_cancels_nothing(project):
    reply, release = held()
    with Screen(project, reply) as screen:
        screen.enter("go")
        screen.send("one two", alt("b"), LEFT, alt(ENTER))
        screen.see_draft("one\n| two")
        release.set()
        assert screen.see_verdict() == "unchanged"


def test_cancelling_keeps_the_text_so_far(project):
    with Screen(project, held(say("Half of a sentence, then the rest."), after=3)[0]) as screen:
        screen.enter("go")
        screen.see("Half of a sentence")
        screen.send(ctrl("c"))
        screen.see_verdict()
        assert screen.quit().count("Half of a sentence") == 1


def test_cancelling_hangs_up_on_the_server(project, server):
    closed = threading.Event()

    def endless():
        try:
            while True:
                yield from (b": alive\n\n", 0.01)
        finally:
            closed.set()

    with Screen(project, lambda _: Reply(endless())) as screen:
        screen.enter("go")
        screen.until(lambda: server.requests)
        screen.send(ctrl("c"))
        screen.until(closed.is_set, "the connection close")
        assert screen.see_verdict() == "cancelled"


def test_every_turn_in_a_quick_row_can_be_cancelled(project, server):
    with Screen(project, held()[0]) as screen:
        for number in range(1, 6):
            screen.enter("go")
            screen.until(lambda number=number: len(server.requests) == number)
            screen.send(ctrl("c"))
            assert screen.see_verdict(number) == "cancelled"


def test_ctrl_c_that_arrives_with_enter_is_a_key_and_no_paste(project):
    with Screen(project, held()[0]) as screen:
        screen.type("go")
        screen.send(ENTER, ctrl("c"))
        screen.see_status("again quits")
        screen.send(ctrl("c"))
        assert screen.see_exit() == 0


def test_a_retry_is_announced_and_the_turn_goes_on(project):
    with Screen(project, page({"error": {"message": "overloaded"}}, 503, {"Retry-After": "0"}), ANSWER) as screen:
        assert screen.turn("go") == "unchanged"
        screen.see_row("overloaded.*again")
