"""What keys do to a draft."""

import pytest

from codehamr import Editor, Keyboard, width_of
from screen import BACKSPACE, DELETE, DOWN, END, ENTER, HOME, LEFT, RIGHT, TAB, UP, alt, ctrl, pasted

NEWLINE = ctrl("j")


def after(editor, keys, width=80):
    """The draft as it is drawn after these keys, with `|` before the cursor."""
    for key, text in Keyboard({}.get).feed(keys):
        editor.press(key, text, width)
    return editor.unfolded(f"{editor.text[: editor.at]}|{editor.text[editor.at :]}", as_labels=True)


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
    "ctrl y brings back what was killed": ["one two" + ctrl("w") + HOME + ctrl("y"), "two|one "],
    "alt b and f move by words": ["go src/main" + alt("b"), "go src/|main", alt("b") * 2 + alt("f"), "go| src/main"],
    "ctrl arrows move by words": ["one two\x1b[1;5D", "one |two", HOME + "\x1b[1;5C", "one| two"],
    "alt enter and ctrl j start a line": ["a" + alt(ENTER), "a\n|", "b" + NEWLINE + "c", "a\nb\nc|"],
    "up and down keep the column": ["abcd\nefgh" + LEFT * 2 + UP, "ab|cd\nefgh", DOWN, "abcd\nef|gh"],
    "up keeps the column over wide characters": ["漢字漢字\nabcd" + UP, "漢字|漢字\nabcd"],
    "a wide character is one step": ["a漢🙂" + LEFT, "a漢|🙂", BACKSPACE, "a|🙂"],
    "an accent goes with its letter": ["xe\u0301", "xe\u0301|", BACKSPACE, "x|"],
    "unknown keys type nothing": ["a\x1b[15~\x1b[1;2P\x1bOP\x1b[Z\x00\x1cb", "ab|"],
    "tab leaves ordinary text alone": ["ab" + LEFT + TAB + "x", "ax|b"],
}


@pytest.mark.parametrize("case", EDITS)
def test_keys_edit_as_in_a_shell(case):
    editor = Editor()
    assert [after(editor, keys) for keys in EDITS[case][::2]] == EDITS[case][1::2]


def test_up_and_down_walk_the_history_and_keep_the_draft():
    editor = Editor()
    editor.history = ["first", "second"]
    drafts = [after(editor, keys) for keys in ("draft" + UP, UP, UP, DOWN, DOWN, DOWN + "s")]
    assert drafts == ["second|", "first|", "first|", "second|", "draft|", "drafts|"]


def test_up_recalls_only_from_the_first_row():
    editor = Editor()
    editor.history = ["old"]
    assert after(editor, "0123456789abc" + UP, width=10) == "012|3456789abc"
    assert after(editor, UP, width=10) == "old|"


def test_a_long_paste_is_one_character_until_it_is_sent():
    editor, text = Editor(), "line\n" * 50
    label = "[pasted 50 lines, 250 characters]"
    assert after(editor, "a" + pasted("other\n" * 50) + BACKSPACE) == "a|"
    assert after(editor, pasted(text) + "b" + LEFT * 2) == f"a|{label}b"
    assert editor.unfolded(editor.text) == f"a{text}b"


def test_tab_goes_round_until_another_key_and_goes_on_from_a_sole_match():
    editor = Editor()
    editor.complete = {"s": ["shop.py", "src/"], "sr": ["src/"], "src/": ["src/a.py"]}.__getitem__
    assert [after(editor, keys) for keys in ("s" + TAB, TAB, TAB)] == ["shop.py|", "src/|", "shop.py|"]
    assert [after(editor, keys) for keys in (ctrl("u") + "sr" + TAB, TAB)] == ["src/|", "src/a.py|"]


@pytest.mark.parametrize("width", [4, 9, 10])
def test_no_character_is_drawn_past_the_right_edge(width):
    editor = Editor()
    after(editor, "a漢字🙂b" * 4 + pasted("x\x1b\ty") + pasted("line\n" * 50))
    assert all(spot.column + width_of(spot.drawn) <= width for spot in editor.layout(width))
    assert all(spot.drawn.isprintable() for spot in editor.layout(width))
