"""The editor in a real terminal: what is drawn, what is sent, and the history on disk."""

import pytest

from screen import BACKSPACE, ENTER, LEFT, UP, Screen, alt, ctrl, pasted, prompts

NEWLINE = ctrl("j")


def test_enter_sends_the_whole_draft_wherever_the_cursor_is(project):
    with Screen(project) as screen:
        screen.send("one", alt(ENTER), "two", UP)
        screen.see_draft("one|\ntwo")
        screen.send(ENTER)
        screen.see_verdict()
        assert screen.quit().count("> one\n  two\n") == 1
    assert prompts(project.server.requests[0]) == ["one\ntwo"]


def test_each_modified_enter_starts_a_line_and_sends_nothing(project):
    keys = [alt(ENTER), NEWLINE, "\x1b[13;2u", "\x1b[13;5u", "\x1b[27;2;13~", "\x1bOM"]
    with Screen(project) as screen:
        screen.send(*(f"a{key}" for key in keys), "z")
        screen.see_draft("a\n" * len(keys) + "z|")
        screen.send(ENTER)
        screen.see_verdict()
    assert [prompts(request) for request in project.server.requests] == [["a\n" * len(keys) + "z"]]


def test_a_character_split_across_reads_is_one_character(project):
    with Screen(project) as screen:
        screen.send("ab", "漢".encode()[:2])
        screen.see_draft("ab|")
        screen.send("漢".encode()[2:])
        screen.see_draft("ab漢|")
        screen.send(b"\xff")
        screen.see_draft("ab漢\ufffd|")


def test_ctrl_l_clears_the_prompt_and_the_window_but_not_the_conversation(project):
    with Screen(project) as screen:
        screen.turn("first")
        screen.type("unwanted")
        screen.send(ctrl("l"))
        screen.until(lambda: screen.draft == "|" and "first" not in "".join(screen.window))
        screen.turn("second")
    assert prompts(project.server.requests[-1]) == ["first", "second"]


def test_ctrl_c_keeps_the_draft_and_quits_only_when_pressed_twice_in_a_row(project):
    with Screen(project) as screen:
        screen.send("keep", ctrl("c"))
        screen.see_status("again quits")
        screen.send("!", ctrl("c"))
        screen.see_draft("keep!|")
        screen.send("?")
        screen.see_draft("keep!?|")
        screen.send(ctrl("c"), ctrl("c"))
        assert screen.see_exit() == 0


def test_history_survives_a_restart_with_its_line_breaks(project):
    with Screen(project) as screen:
        screen.send("één", NEWLINE, "two", ENTER)
        screen.see_verdict()
        screen.quit()
    with Screen(project) as screen:
        screen.send(UP)
        screen.see_draft("één\ntwo|")


def test_a_damaged_history_line_costs_no_other(project):
    project.put(".codehamr/history", b'"good"\n\xff{torn\n42\n"cut of')
    with Screen(project) as screen:
        screen.turn("new")
        screen.quit()
    with Screen(project) as screen:
        screen.send(UP)
        screen.see_draft("new|")
        screen.send(UP)
        screen.see_draft("good|")


def test_a_paste_of_several_lines_is_one_unsent_draft(project):
    with Screen(project) as screen:
        screen.send(pasted("one\ntwo\n"))
        screen.see_draft("one\ntwo\n|")
        screen.send("three", ENTER)
        screen.see_verdict()
    assert [prompts(request) for request in project.server.requests] == [["one\ntwo\nthree"]]


def test_a_megabyte_paste_folds_to_a_label_and_is_sent_whole(project):
    project.configure(context_size=2_000_000)
    text = "".join(f"{number:06} {'é log line' * 5}\n" for number in range(17_000))
    assert len(text.encode()) > 1 << 20
    with Screen(project) as screen:
        screen.send("read ", pasted(text), " please")
        screen.see_row(r"^> read \[pasted 17,000 lines.*\] please$")
        assert not project.server.requests
        screen.send(ENTER)
        screen.see_verdict()
        assert "log line" not in screen.quit()
    assert prompts(project.server.requests[0]) == [f"read {text} please"]


def test_a_folded_paste_is_deleted_whole_and_recalled_folded(project):
    text = f"{'line ' * 20}.\n" * 50
    with Screen(project) as screen:
        screen.send("a", pasted("other\n" * 50), BACKSPACE, pasted(text), ENTER)
        screen.see_verdict()
        screen.quit()
    with Screen(project) as screen:
        screen.send(UP)
        screen.see_row(r"^> a?\[pasted 50 lines")
        screen.send(ENTER)
        screen.see_verdict()
    assert [prompts(request) for request in project.server.requests] == [["a" + text]] * 2


@pytest.mark.parametrize("columns", [20, 21])
def test_wide_characters_wrap_whole_at_the_right_edge(project, columns):
    text = "漢字🙂かな" * 3 + "a" + "한🚀" * 6
    with Screen(project, columns=columns) as screen:
        screen.send(text)
        screen.until(lambda: (screen.draft or "").replace("\n", "") == text + "|")
        screen.send(LEFT * 13, BACKSPACE)
        screen.until(lambda: (screen.draft or "").replace("\n", "") == f"{text[:14]}|{text[15:]}")
        screen.send(ENTER)
        screen.see_verdict()
        assert "".join(screen.quit().split()).count("漢字🙂") == 3
    assert prompts(project.server.requests[0]) == [text[:14] + text[15:]]


def test_a_draft_taller_than_the_window_scrolls_with_the_cursor(project):
    lines = [f"row{number:02}" for number in range(40)]
    with Screen(project, lines=10) as screen:
        screen.send(NEWLINE.join(lines))
        screen.until(lambda: (screen.draft or "").endswith("row38\nrow39|"))
        screen.send(UP * 39)
        screen.until(lambda: (screen.draft or "").startswith("row00|\nrow01"))
        screen.send(ENTER)
        screen.see_verdict()
        assert [word for word in screen.quit().split() if word.startswith("row")] == lines
    assert prompts(project.server.requests[0]) == ["\n".join(lines)]


def test_the_draft_survives_a_narrower_and_a_wider_window(project):
    text = "abcdefghij" * 6
    with Screen(project) as screen:
        screen.type(text)
        screen.resize(20, 30)
        screen.until(lambda: (screen.draft or "").replace("\n", "") == text + "|")
        screen.resize(1, 1)
        screen.send("!")
        screen.resize(100, 30)
        screen.see_draft(f"{text}!|")
