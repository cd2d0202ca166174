"""What a turn looks like, how it is queued and cancelled, and the state in which the terminal is left."""

import os
import re
import signal
import sys
import threading

import pytest

from project import ANSWER, CLAIM, FIX, GIVE_UP, GREEN, RUN_TEST, SCRIPT, TEST
from screen import ENTER, LEFT, Screen, ctrl, held, prompts
from server import Reply, bash, frames, page, read, refusal, say, think, write

HOSTILE = "A\x1b[2J\x1b[HB\x1b]0;owned\x07C\x1b]52;c;b3duZWQ=\x07D\x9b31mE\x1b[?1049hF\x08\x08G"


def assert_inert(screen):
    assert screen.emulator.title == ""
    assert screen.text.startswith("[job")
    assert not re.search(rb"\x1b\]|\x07|\x08|\xc2\x9b|\x1b\[2J|\x1b\[\?1049", screen.raw)


# Streamed text


def test_text_shows_while_it_streams_and_stays_once(project):
    reply, release = held(say("The first twenty-four ch" + "aracters came early."), after=3)
    with Screen(project, reply) as screen:
        screen.enter("go")
        screen.see("The first twenty-four")
        release.set()
        screen.see_verdict()
        left = screen.quit()
    assert left.count("The first") == left.count("The first twenty-four characters came early.") == 1
    assert "writing" not in left
    assert "% of" not in left


def test_bold_and_code_are_styled_and_reasoning_is_faint(project):
    text = "Plain **strong** and `inline` words.\n```python\nx = a ** b ** c\n```\nAfter."
    with Screen(project, Reply(frames(think("Pondering."), say(text), delta_size=1))) as screen:
        screen.turn("go")
        assert "Plain strong and inline words." in screen.quit()
        assert "x = a ** b ** c" in screen.text
        assert screen.style("strong").bold
        assert screen.style("inline").fg != "default"
        assert screen.style("Pondering.").italics
        for plain in ("Plain", "words.", "After."):
            assert screen.style(plain)._replace(data=" ") == screen.emulator.default_char


def test_stars_that_mark_nothing_are_shown(project):
    lines = ["It returns 2 ** 8.", "Pass **kwargs on.", "Match src/**/*.py there."]
    with Screen(project, say("\n".join(lines))) as screen:
        screen.turn("go")
        assert "\n".join(lines) in screen.quit()


def test_prose_wraps_between_words_and_loses_no_wide_character(project):
    words, wide = [f"word{number}" for number in range(30)], "漢字🙂" * 20
    with Screen(project, say(" ".join(words) + "\n" + wide), columns=30) as screen:
        screen.turn("go")
        left = screen.quit()
    assert re.findall(r"word\d+", left) == words
    assert wide in left.replace("\n", "")


def test_narrowing_to_20_columns_while_streaming_loses_and_doubles_nothing(project):
    words = [f"<{number:03}>" for number in range(600)]
    text = "".join(word + ("\n" if number % 25 == 24 else " ") for number, word in enumerate(words))
    events, gates = frames(say(text), delta_size=60), [threading.Event(), threading.Event()]
    reply = Reply([*events[:21], gates[0], *events[21:41], gates[1], *events[41:]])
    with Screen(project, reply, lines=12) as screen:
        screen.enter("go")
        screen.type("a draft that is wider than twenty columns")
        screen.see("<188>")
        gates[0].set()
        screen.resize(20, 12)
        screen.see("<388>")
        screen.resize(70, 12)
        gates[1].set()
        screen.see_verdict()
        screen.see_draft("a draft that is wider than twenty columns|")
        screen.send(ctrl("u"))
        left = "".join(screen.quit().split())
    assert re.findall(r"<\d*>?", left) == words
    assert "draft" not in left
    assert "writing" not in left


def test_escape_sequences_from_the_model_do_nothing(project):
    with Screen(project, [think(HOSTILE), read(HOSTILE)], say(f"{HOSTILE}\nUnverified: {HOSTILE}")) as screen:
        screen.turn("go")
        assert "G" in screen.quit()
        assert_inert(screen)


def test_escape_sequences_from_tools_and_files_do_nothing(project):
    project.put("hostile.txt", HOSTILE + "\nlast line\n")
    os.mkfifo(project.base / "gate")
    steps = bash("cat hostile.txt ../gate"), write("a\x1b[2J.txt", HOSTILE), GIVE_UP
    with Screen(project, *steps, flags="--yolo") as screen:
        screen.enter("go")
        screen.see("last line", "running a command")
        (project.base / "gate").write_text("")
        screen.see_verdict()
        screen.quit()
        assert_inert(screen)


def test_escape_sequences_from_the_server_do_nothing(project):
    project.server.pages["/v1/models"] = {"data": [{"id": "scripted"}, {"id": HOSTILE}]}
    with Screen(project, refusal(400, HOSTILE)) as screen:
        assert screen.turn("go") == "ERROR"
        screen.enter("/model")
        screen.answer("Which model?", "2")
        screen.see("Now using")
        screen.quit()
        assert_inert(screen)


# Tools and verdicts


def test_a_running_command_shows_only_its_last_lines(project):
    with Screen(project, bash("seq -f 'line %g.' 40; sleep 60"), flags="--yolo") as screen:
        screen.enter("go")
        screen.see("$ seq", "line 39.", "line 40.", "running a command")
        assert "line 30." not in screen.text


def test_a_fix_shows_its_calls_a_coloured_diff_the_rejection_and_the_verdict(project):
    with Screen(project, read("shop.py"), RUN_TEST, FIX, CLAIM, RUN_TEST, CLAIM, flags="--yolo") as screen:
        assert screen.turn("Fix total().") == "VERIFIED"
        left = screen.quit()
        assert (screen.style("price + count").fg, screen.style("price * count").fg) == ("red", "green")
        assert screen.style("VERIFIED").fg == "green"
    order = ["read shop.py", f"$ {TEST}", "AssertionError", "edit shop.py", "Rejected", f"$ {TEST}", "VERIFIED"]
    order += ["red → green", TEST, GREEN, "shop.py", "--resume"]
    assert re.search(".*".join(map(re.escape, order)), left, re.S), left


def test_verdicts_are_told_apart_without_colour(project):
    steps = FIX, RUN_TEST, CLAIM, write("note.txt", "x"), GIVE_UP, ANSWER, refusal(400, "no good")
    with Screen(project, *steps, flags="--yolo", NO_COLOR="1") as screen:
        assert [screen.turn(prompt) for prompt in "abcd"] == ["VERIFIED", "UNVERIFIED", "unchanged", "ERROR"]
        left = screen.quit()
        assert {(cell.fg, cell.bg) for row in screen.cells for cell in row} == {("default", "default")}
    assert len(set(re.findall(r"(?m)^ ?(\S) (?:VERIFIED|UNVERIFIED|unchanged|ERROR)", left))) == 4
    assert re.search(r"UNVERIFIED.*I cannot check this", left)
    assert left.count("no good") == 1


def test_the_status_row_has_model_window_time_and_the_summed_cost(project):
    reply = Reply(frames(ANSWER, input_tokens=16_000, output_tokens=384, cost=0.25))
    project.configure(key="k")
    with Screen(project, reply) as screen:
        screen.see_status("scripted")
        screen.turn("one")
        screen.see_status(r"scripted · 25% of 64k · \d+s.* · \$0\.25$")
        screen.turn("two")
        screen.see_status(r"\$0\.50$")


def test_the_status_row_shows_the_window_that_is_really_served(project):
    project.server.pages["/v1/models"] = {"data": [{"id": "scripted", "max_model_len": 32768}]}
    with Screen(project, held()[0]) as screen:
        screen.enter("go")
        screen.see("reading the prompt")
        screen.see_status("of 32k")


def test_the_clocks_run_and_the_rate_shows_while_a_reply_streams(project):
    events = frames(say("word " * 2000), delta_size=5)
    with Screen(project, Reply([piece for event in events for piece in (event, 0.02)])) as screen:
        screen.enter("go")
        screen.see_row(r"writing [1-9]\d*s\b")
        screen.see_status(r" [1-9]\d*s · [1-9]\d* tok/s")


# Waiting, queueing and cancelling


def loading_ollama(server):
    server.pages["/api/ps"] = {"models": []}
    server.pages["/api/generate"] = Reply([b"{}"], hold=threading.Event())


def silent_model_list(server):
    server.pages["/v1/models"] = Reply([b"{}"], hold=threading.Event())


# The words on the screen, the model's first step, and what else the server does.
WAITS = {
    "for the model list": ("asking the server", None, silent_model_list),
    "for the model to load": ("loading the model", None, loading_ollama),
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
    words, step, prepare = WAITS[wait]
    with Screen(project, *filter(None, [step, ANSWER]), flags="--yolo") as screen:
        pages = dict(server.pages)
        screen.until(lambda: server.hits)
        if prepare:
            prepare(server)
        screen.enter("first")
        screen.see_row(rf"^\S {words} (\d+m)?\d+s\b")
        screen.until(lambda: server.requests or not step)
        screen.enter("second")
        screen.see("queued: second")
        screen.send(ctrl("c"))
        assert screen.see_verdict() == "cancelled"
        screen.see_draft("second|")
        server.pages = pages
        screen.send(ENTER)
        assert screen.see_verdict(2) == "unchanged"
        assert "queued" not in screen.quit()
    assert prompts(server.requests[-1])[-1] == "second"
    assert not (project.dir / "late.txt").exists()


def test_queued_prompts_run_in_order_as_turns_of_their_own(project):
    reply, release = held()
    with Screen(project, reply, ANSWER) as screen:
        for line in ("first", "second", "/cost", "third"):
            screen.enter(line)
        screen.type("unsent")
        screen.see("queued: second", "queued: /cost", "queued: third")
        release.set()
        screen.see_verdict(3)
        screen.see_draft("unsent|")
        screen.see("tokens in")
    assert [prompts(request)[-1] for request in project.server.requests] == ["first", "second", "third"]


def test_cancelling_puts_the_queue_before_the_draft(project):
    with Screen(project, held()[0]) as screen:
        for line in ("first", "second", "third"):
            screen.enter(line)
        screen.until(lambda: project.server.requests)
        screen.send("draft", ctrl("c"))
        screen.see_draft("second\nthird\ndraft|")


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


# Terminals of other kinds


@pytest.mark.parametrize("term", ["no-such-terminal", "", "vt100", "linux", "screen"])
def test_editing_and_a_turn_work_on_other_terminals(project, term):
    with Screen(project, ANSWER, TERM=term) as screen:
        screen.send("ac", LEFT, "b")
        screen.see_draft("ab|c")
        screen.send(ENTER)
        screen.see_verdict()
        left = screen.quit()
        screen.assert_restored()
    assert (left.count("abc"), left.count("It adds them."), left.count("$<")) == (1, 1, 0)


# Leaving

EXITS = {
    "ctrl d": (lambda screen: screen.send(ctrl("d")), 0),
    "ctrl c twice": (lambda screen: screen.send(ctrl("c"), ctrl("c")), 0),
    "sigterm": (lambda screen: os.kill(screen.pid, signal.SIGTERM), 143),
    "sighup": (lambda screen: os.kill(screen.pid, signal.SIGHUP), 129),
}


@pytest.mark.parametrize("busy", [False, True], ids=["idle", "busy"])
@pytest.mark.parametrize("way", EXITS)
def test_the_terminal_is_restored_on_exit(project, way, busy):
    leave, status = EXITS[way]
    os.mkfifo(project.base / "alive")
    alive = os.open(project.base / "alive", os.O_RDONLY | os.O_NONBLOCK)
    command = bash("exec 3>../alive; echo $((6 * 7)) up; sleep 60")
    with open(alive, "rb", buffering=0) as pipe, Screen(project, command, flags="--yolo") as screen:
        assert screen.modes != screen.first_modes
        if busy:
            screen.enter("go")
            screen.see("42 up")
        leave(screen)
        assert screen.see_exit() == status
        screen.assert_restored()
        screen.see_row(r"^\[exit \d+]\n?\Z")
        assert "% of" not in screen.text
        screen.until(lambda: pipe.read(1) == b"", "the command end")


@pytest.mark.parametrize("way", ["ctrl z", "sigtstp"])
def test_suspending_restores_the_terminal_and_resuming_brings_back_the_draft(project, way):
    with Screen(project) as screen:
        screen.type("draft")
        for stops in (1, 2):
            screen.send(ctrl("z")) if way == "ctrl z" else os.killpg(screen.pid, signal.SIGTSTP)
            screen.until(lambda stops=stops: screen.text.count("[stopped]") == stops)
            screen.assert_restored()
            screen.send("fg\n")
            screen.see_draft("draft|")
        screen.send(LEFT, "-")
        screen.see_draft("draf-|t")
        assert screen.text.count("draf") == 1


def test_a_turn_goes_on_after_ctrl_z(project, server):
    reply, release = held()
    with Screen(project, reply) as screen:
        screen.enter("go")
        screen.until(lambda: server.requests)
        screen.send(ctrl("z"))
        screen.see("[stopped]")
        release.set()
        screen.send("fg\n")
        assert screen.see_verdict() == "unchanged"
        assert screen.quit().count("Late answer.") == 1


# The function works until the file `break` appears.
BREAKER = """
import os, sys, {module}
real = {module}.{function}
def broken(*arguments, **options):
    if os.path.exists("../break"):
        raise RuntimeError("injected fault")
    return real(*arguments, **options)
{module}.{function} = broken
sys.path[0] = {folder!r}
import codehamr
codehamr.main()
"""


@pytest.mark.parametrize("name", ["json.dumps", "os.get_terminal_size", "select.select"])
def test_a_crash_restores_the_terminal_and_is_reported(project, name):
    """The first function fails in the agent, the second while drawing, and the third while waiting for keys."""
    module, function = name.split(".")
    launcher = BREAKER.format(module=module, function=function, folder=str(SCRIPT.parent))
    with Screen(project, program=[sys.executable, "-c", launcher]) as screen:
        screen.turn("first")
        screen.type("second")
        (project.base / "break").touch()
        screen.send(ENTER)
        status = screen.see_exit()
        screen.assert_restored()
        assert "injected fault" in screen.text
        assert status == 1
