"""Keys, pastes and history: what they do to the draft, and what is sent."""

import pytest

from screen import (
    BACKSPACE,
    DELETE,
    DOWN,
    END,
    ENTER,
    ESCAPE,
    HOME,
    LEFT,
    RIGHT,
    TAB,
    UP,
    Screen,
    alt,
    ctrl,
    pasted,
    prompts,
)

NEWLINE = ctrl("j")

# Each case is keys and the draft they leave, in turns. `|` stands before the cursor.
EDITS = {
    "arrows move and stop at both ends": ["ab", "ab|", RIGHT + LEFT, "a|b", LEFT * 3, "|ab", RIGHT + "x", "ax|b"],
    "arrows in application mode": ["abc\x1bOD\x1bOD", "a|bc", "\x1bOC", "ab|c", "\x1bOH", "|abc", "\x1bOF", "abc|"],
    "home and end": ["abc" + HOME, "|abc", END, "abc|", "\x1b[1~", "|abc", "\x1b[4~", "abc|"],
    "ctrl a and e stay on their line": ["ab\ncd" + ctrl("a"), "ab\n|cd", UP + ctrl("e"), "ab|\ncd"],
    "backspace and delete": ["abcd" + BACKSPACE, "abc|", ctrl("h"), "ab|", HOME + BACKSPACE + DELETE, "|b"],
    "ctrl d deletes in a draft": ["ab" + ctrl("d") + HOME + ctrl("d"), "|b"],
    "ctrl k kills to the end": ["one two" + LEFT * 4 + ctrl("k"), "one|"],
    "ctrl k at the end joins lines": ["ab\ncd" + UP + ctrl("k"), "ab|cd"],
    "ctrl u kills to the start": ["one two" + LEFT * 3 + ctrl("u"), "|two"],
    "ctrl w kills up to a space": ["see src/a.py  " + ctrl("w"), "see |", ctrl("w"), "|"],
    "ctrl y brings back what was killed": ["one two" + ctrl("w") + HOME + ctrl("y"), "two|one"],
    "alt b and f move by words": ["go src/main" + alt("b"), "go src/|main", alt("b") * 2 + alt("f"), "go| src/main"],
    "ctrl arrows move by words": ["one two\x1b[1;5D", "one |two", HOME + "\x1b[1;5C", "one| two"],
    "alt enter and ctrl j start a line": ["a" + alt(ENTER), "a\n|", "b" + NEWLINE + "c", "a\nb\nc|"],
    "up and down keep the column": ["abcd\nefgh" + LEFT * 2 + UP, "ab|cd\nefgh", DOWN, "abcd\nef|gh"],
    "up keeps the column over wide characters": ["漢字漢字\nabcd" + UP, "漢字|漢字\nabcd"],
    "a wide character is one step": ["a漢🙂" + LEFT, "a漢|🙂", BACKSPACE, "a|🙂"],
    "an accent goes with its letter": ["xe\u0301", "xé|", BACKSPACE, "x|"],
    "unknown keys type nothing": ["a\x1b[15~\x1b[1;2P\x1bOP\x1b[Z\x00\x1cb", "ab|"],
    "tab leaves ordinary text alone": ["ab" + LEFT + TAB + "x", "ax|b"],
    "bytes that are not utf-8 are replaced": [b"a\xffb", "a\ufffdb|"],
}


@pytest.mark.parametrize("case", EDITS)
def test_keys_edit_as_in_a_shell(project, case):
    with Screen(project) as screen:
        for keys, draft in zip(EDITS[case][::2], EDITS[case][1::2]):
            screen.send(keys)
            screen.see_draft(draft)
    assert not project.server.requests


def test_enter_sends_the_whole_draft_wherever_the_cursor_is(project):
    with Screen(project) as screen:
        screen.send("one", alt(ENTER), "two", UP)
        screen.see_draft("one|\ntwo")
        screen.send(ENTER)
        screen.see_verdict()
        assert screen.quit().count("> one\n  two\n") == 1
    assert prompts(project.server.requests[0]) == ["one\ntwo"]


def test_a_blank_draft_is_not_sent(project):
    with Screen(project) as screen:
        screen.enter("  ")
        screen.turn("real")
    assert [prompts(request) for request in project.server.requests] == [["real"]]


def test_a_key_split_across_reads_is_one_key(project):
    with Screen(project) as screen:
        screen.send("ab", "漢".encode()[:2])
        screen.see_draft("ab|")
        screen.send("漢".encode()[2:], LEFT[:2])
        screen.see_draft("ab漢|")
        screen.send(LEFT[2:])
        screen.see_draft("ab|漢")


def test_escape_does_not_swallow_a_control_key(project):
    with Screen(project) as screen:
        screen.send("ab", ESCAPE, LEFT)
        screen.see_draft("a|b")
        screen.send(ESCAPE, ctrl("c"))
        screen.see_status("again")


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


# History


def test_up_and_down_walk_the_history_and_keep_the_draft(project):
    with Screen(project) as screen:
        for prompt in ("first", "second", "second"):
            screen.turn(prompt)
        screen.type("draft")
        for key, draft in (
            (UP, "second"),
            (UP, "first"),
            (UP + DOWN, "second"),
            (DOWN, "draft"),
            (DOWN + "s", "drafts"),
        ):
            screen.send(key)
            screen.see_draft(f"{draft}|")


def test_up_recalls_only_from_the_first_row(project):
    with Screen(project, columns=20) as screen:
        screen.send("old", ENTER)
        screen.see_verdict()
        screen.send("x" * 20, UP)
        screen.until(lambda: (screen.draft or "").partition("\n")[0].count("|") and "\n" in screen.draft)
        screen.send(UP)
        screen.see_draft("old|")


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


# Pastes


@pytest.mark.parametrize("keys", [pasted("one\ntwo\n"), "one\rtwo\r", "one\r\ntwo\r\n"], ids=["marked", "bare", "crlf"])
def test_a_paste_of_several_lines_is_one_unsent_draft(project, keys):
    with Screen(project) as screen:
        screen.send(keys)
        screen.see_draft("one\ntwo\n|")
        screen.send("three", ENTER)
        screen.see_verdict()
    assert [prompts(request) for request in project.server.requests] == [["one\ntwo\nthree"]]


def test_a_paste_may_be_cut_anywhere_between_reads(project):
    keys = "a" + pasted("one\ntwo\n")
    with Screen(project) as screen:
        for cut in (4, 11, len(keys) - 2):
            screen.send(keys[:cut])
            screen.until(lambda: (screen.draft or "").startswith("a"))
            screen.send(keys[cut:])
            screen.see_draft("aone\ntwo\n|")
            screen.send(ctrl("l"))
            screen.see_draft("|")
    assert not project.server.requests


def test_control_keys_inside_a_paste_are_text(project):
    text = "a\x03\x03\x04\x1b[2J\tb"
    with Screen(project) as screen:
        screen.send(pasted(text))
        screen.until(lambda: (screen.draft or "").endswith("b|"))
        screen.send(ENTER)
        screen.see_verdict()
        assert "[job" in screen.quit()
    assert prompts(project.server.requests[0]) == [text]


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


# Drafts that do not fit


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


def test_ctrl_c_works_after_a_paste_that_never_ended(project):
    with Screen(project) as screen:
        screen.send("a \x1b[200~half")
        screen.see_draft("a |")
        screen.send(ctrl("c"))
        screen.see("Ctrl+C again", "> a half")
