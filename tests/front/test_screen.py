"""What a turn looks like in a terminal."""

import os
import re
import threading

import pytest

from project import ANSWER, CLAIM, FIX, GIVE_UP, GREEN, RUN_TEST, TEST
from screen import ENTER, LEFT, Screen, ctrl, held
from server import Reply, bash, frames, read, refusal, say, think, write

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
    order = [
        "read shop.py",
        "lines 1-2",
        f"$ {TEST}",
        "AssertionError",
        "edit shop.py",
        "Rejected",
        f"$ {TEST}",
        "VERIFIED",
    ]
    order += ["red → green", TEST, GREEN, "shop.py +1 -1"]
    assert re.search(".*".join(map(re.escape, order)), left, re.S), left


def test_a_read_shows_its_line_range_and_none_of_its_lines(project):
    project.put("long.txt", "".join(f"row {number}\n" for number in range(1, 100)))
    with Screen(project, read("long.txt", offset=40, limit=10), ANSWER) as screen:
        screen.turn("go")
        left = screen.quit()
    assert re.search(r"read long.txt\s+lines 40-49\b", left) and "row 4" not in left


def test_verdicts_are_told_apart_without_colour(project):
    steps = [FIX, RUN_TEST, CLAIM, write("note.py", "x"), GIVE_UP, write("notes.md", "x"), ANSWER]
    steps += [ANSWER, refusal(400, "no good")]
    with Screen(project, *steps, flags="--yolo", NO_COLOR="1") as screen:
        verdicts = [screen.turn(prompt) for prompt in "abcde"]
        left = screen.quit()
        assert {(cell.fg, cell.bg) for row in screen.cells for cell in row} == {("default", "default")}
    assert verdicts == ["VERIFIED", "UNVERIFIED", "docs", "unchanged", "ERROR"]
    assert re.search(r"docs.*prose.*\n.*changed +notes.md \+1 -0\n", left)
    assert re.search(r"changed +note.py \+1 -0\n.*/undo", left) and left.count("/undo") == 1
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


# Terminals of other kinds


@pytest.mark.parametrize("term", ["no-such-terminal", "", "vt100", "screen"])
def test_editing_and_a_turn_work_on_other_terminals(project, term):
    with Screen(project, ANSWER, TERM=term) as screen:
        screen.send("ac", LEFT, "b")
        screen.see_draft("ab|c")
        screen.send(ENTER)
        screen.see_verdict()
        left = screen.quit()
        screen.assert_restored()
    assert (left.count("abc"), left.count("It adds them."), left.count("$<")) == (1, 1, 0)
