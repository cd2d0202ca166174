"""How what a terminal sends becomes keys and pastes."""

import pytest

import codehamr
from codehamr import Key, Keyboard
from screen import ENTER, ESCAPE, LEFT, alt, ctrl, pasted


@pytest.fixture
def keyboard():
    return Keyboard({"kcuu1": "\x1b[99~"}.get)


def keys(keyboard, *reads):
    """Text as it is, a paste in a list, and any other key by its name."""
    found = [pair for text in reads for pair in keyboard.feed(text)]
    return [{Key.TEXT: text, Key.PASTE: [text]}.get(key, key) for key, text in found]


MODIFIERS = range(2, 17)  # every mix of Shift, Alt, Ctrl and Super
ENTERS = {
    "legacy": [alt(ENTER), alt("\n"), ctrl("j")],
    "konsole": ["\x1bOM"],
    "kitty": [f"\x1b[13;{number}u" for number in MODIFIERS],
    "xterm": [f"\x1b[27;{number};13~" for number in MODIFIERS],
}


@pytest.mark.parametrize("terminal", ENTERS)
def test_every_modified_enter_is_a_new_line(keyboard, terminal):
    for code in ENTERS[terminal]:
        assert keys(keyboard, f"a{code}b") == ["a", Key.NEWLINE, "b"], code
        assert keys(keyboard, *code) == [Key.NEWLINE], code


@pytest.mark.parametrize("code", [ENTER, "\x1b[13u"])
def test_a_plain_enter_submits_also_when_it_arrives_with_text_or_twice(keyboard, code):
    assert keys(keyboard, f"go{code}{code}") == ["go", Key.ENTER, Key.ENTER]


def test_the_terminals_own_codes_count_beside_xterms(keyboard):
    assert keys(keyboard, "\x1b[99~\x1b[A") == [Key.UP, Key.UP]


def test_escape_is_a_key_only_once_nothing_has_followed_it(keyboard, monkeypatch):
    monkeypatch.setattr(codehamr, "ESCAPE_SECONDS", 3600)
    assert keys(keyboard, ESCAPE) == list(keyboard.lapse()) == []
    assert keys(keyboard, LEFT[1:], ESCAPE) == [Key.LEFT]
    monkeypatch.setattr(codehamr, "ESCAPE_SECONDS", -1)
    assert [key for key, _ in keyboard.lapse()] == [Key.ESCAPE]
    assert keys(keyboard, "b") == ["b"]


def test_half_a_code_lapses_without_a_trace(keyboard, monkeypatch):
    monkeypatch.setattr(codehamr, "ESCAPE_SECONDS", -1)
    assert keys(keyboard, "\x1b[1;") == list(keyboard.lapse()) == []
    assert keys(keyboard, "A") == ["A"]


def test_escape_does_not_swallow_ctrl_c(keyboard):
    assert keys(keyboard, ESCAPE + ctrl("c")) == [Key.ESCAPE, Key.CANCEL]


def test_alt_with_an_arrow_moves_by_words_and_cancels_nothing(keyboard):
    assert keys(keyboard, alt(LEFT), "\x1b[1;3D") == [Key.WORD_LEFT] * 2


@pytest.mark.parametrize("text", [pasted("one\ntwo\n"), "one\rtwo\r", "one\r\ntwo\r\n"], ids=["marked", "bare", "crlf"])
def test_lines_that_arrive_at_once_are_one_paste(keyboard, text):
    assert keys(keyboard, text) == [["one\ntwo\n"]]


def test_a_paste_may_be_cut_anywhere_between_reads(keyboard):
    text = pasted("one\ntwo\n")
    for cut in range(1, len(text)):
        assert keys(keyboard, text[:cut], text[cut:]) == [["one\ntwo\n"]], cut
    assert keys(keyboard, *text) == [["one\ntwo\n"]]


def test_a_pause_does_not_end_a_paste(keyboard, monkeypatch):
    monkeypatch.setattr(codehamr, "ESCAPE_SECONDS", -1)
    assert keys(keyboard, "\x1b[200~one\x1b") == list(keyboard.lapse()) == []
    assert keys(keyboard, "[201~") == [["one"]]


def test_control_keys_inside_a_paste_are_text(keyboard):
    text = "a\x03\x03\x04\x1b[2J\tb"
    assert keys(keyboard, pasted(text)) == [[text]]


def test_ctrl_c_works_after_a_paste_that_never_ended(keyboard):
    assert keys(keyboard, "\x1b[200~half", ctrl("c")) == [["half"], Key.CANCEL]
