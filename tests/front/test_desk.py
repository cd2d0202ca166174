"""Where keys go: to the draft, the queue, the running turn or the agent's question."""

import queue

import pytest

import codehamr
from codehamr import Answer, Desk, Entry, Keyboard, Question, Transcript, Wish
from screen import BACKSPACE, ENTER, TAB, UP, ctrl, pasted

ESCAPE = "\x1b[27u"  # the form that needs no pause after it
RUN = Question("Run this?", tuple(Answer))
HINT = "Enter again sends it now"


class Seat:
    """A desk with a user at it and, at first, an agent that is busy."""

    def __init__(self, canvas):
        self.calls = []
        self.desk = Desk(Transcript(canvas), lambda: self.calls.append("interrupt"))
        self.desk.on_typing = lambda: self.calls.append("warm")
        self.replies = queue.SimpleQueue()

    def send(self, *reads):
        for text in reads:
            for key in Keyboard({}.get).feed(text):
                self.desk.press(*key)
                self.desk.hand_out()

    def enter(self, *lines):
        self.send(*(line + ENTER for line in lines))

    def wish(self, question=None):
        """The agent waits for an answer, or else for a prompt."""
        self.desk.take(Wish(question, self.replies))
        self.desk.hand_out()

    def received(self):
        return [self.replies.get() for _ in range(self.replies.qsize())]

    def rows(self):
        rows = [*self.desk.rows(), self.desk.footer("status")]
        return ["".join(text for _, text in row).strip() for row in rows]


@pytest.fixture
def seat(canvas, monkeypatch):
    monkeypatch.setattr(codehamr, "TYPING_PAUSE", 3600)
    return Seat(canvas)


def test_a_blank_draft_is_not_sent(seat):
    seat.wish()
    seat.enter("", "  ", "real")
    assert seat.received() == [Entry("real", True)]


@pytest.mark.parametrize(("keys", "warms"), [("a", True), ("/", False), ("!", False), (UP, False)])
def test_only_the_start_of_a_prompt_warms_and_never_during_a_turn(seat, keys, warms):
    seat.send(keys)
    assert not seat.calls
    seat.wish()
    assert ("warm" in seat.calls) == warms


# The queue and steering


def test_the_hint_shows_while_enter_would_steer(seat):
    seat.enter("more")
    assert seat.rows() == ["queued: more", ">", f"{HINT} · status"]
    seat.send("x")
    assert seat.rows() == ["queued: more", "> x", "status"]
    seat.send(BACKSPACE, ENTER)
    assert seat.rows() == ["steering: more", ">", "status"]


def test_steering_takes_the_prompts_in_order_and_unfolded_and_only_once(seat):
    seat.enter("one", pasted("line\n" * 50), "one", "")
    assert seat.desk.take_steering() == ["one", "line\n" * 50, "one"]
    seat.wish()
    assert seat.desk.take_steering() == seat.received() == []


@pytest.mark.parametrize("command", ["/undo", "!ls", " /undo", " !ls"])
def test_a_command_never_steers(seat, command):
    seat.enter(command)
    assert HINT not in seat.rows()[-1]
    seat.enter("more", "")
    assert seat.desk.take_steering() == ["more"]
    seat.wish()
    assert seat.received() == [Entry(command, True)]


@pytest.mark.parametrize("prompt", ["/etc/hosts is wrong", "![shot](a.png)", "!ls\nfailed"])
def test_a_prompt_that_starts_like_a_command_steers(seat, prompt):
    seat.enter(prompt, "")
    assert seat.desk.take_steering() == [prompt]


@pytest.mark.parametrize("key", [ctrl("c"), ESCAPE], ids=["ctrl c", "esc"])
def test_cancelling_returns_steering_and_queue_before_the_draft(seat, key):
    seat.enter("one", "", "two")
    seat.send("three", key)
    assert (seat.desk.draft.text, seat.calls) == ("one\ntwo\nthree", ["interrupt"])
    seat.wish()
    assert seat.desk.take_steering() == seat.received() == []


def test_esc_with_no_turn_keeps_the_draft_and_never_quits(seat):
    seat.wish()
    seat.send("/he", ESCAPE, ESCAPE, ctrl("c"), ESCAPE, ctrl("c"))
    assert (seat.desk.draft.text, seat.calls, seat.received()) == ("/he", [], [])


# What counts as typed


@pytest.mark.parametrize(
    ("reads", "was_typed"),
    [
        (["!ls"], True),
        ([pasted("!ls")], False),
        (["!", pasted("ls"), " -l"], False),
        ([pasted("!ls"), ctrl("u"), ctrl("y")], False),
        ([pasted("!ls"), ENTER, ESCAPE], False),
        ([pasted("other"), ctrl("l"), "!ls"], True),
        (["!ls " + "x" * 2000], False),
    ],
    ids=["typed", "pasted", "in part", "yanked", "returned", "after a cleared paste", "folded"],
)
def test_an_entry_knows_whether_it_was_typed(seat, reads, was_typed):
    seat.send(*reads, ENTER)
    seat.wish()
    assert [entry.was_typed for entry in seat.received()] == [was_typed]


def test_a_paste_that_went_from_the_answer_to_the_draft_is_still_a_paste(seat):
    seat.wish(RUN)
    seat.send(TAB, pasted("!ls"), ENTER, ESCAPE)
    seat.wish()
    seat.send(ENTER)
    assert seat.received() == [Entry("!ls", False)]


def test_a_command_that_is_recalled_as_a_label_was_not_seen(seat):
    seat.desk.draft.history = ["!ls " + "x" * 5000]
    seat.wish()
    seat.send(UP, ENTER)
    assert [entry.was_typed for entry in seat.received()] == [False]


# Questions


def test_typing_that_empties_the_draft_for_a_moment_does_not_answer(seat):
    seat.send("t")
    seat.wish(RUN)
    seat.send(BACKSPACE, "yes", ENTER)
    assert not seat.received() and "queued: yes" in seat.rows()


def test_after_a_pause_a_question_takes_the_keys_only_from_an_empty_draft(seat, monkeypatch):
    monkeypatch.setattr(codehamr, "TYPING_PAUSE", -1)
    seat.send("t")
    seat.wish(RUN)
    seat.send("e")
    assert seat.rows()[-2:] == ["> te", "Tab to answer; your draft is kept"]
    seat.send(ctrl("u"), "y", ENTER)
    assert [entry.text for entry in seat.received()] == ["y"]


@pytest.mark.parametrize(
    "keys",
    [ENTER, "yesterday" + ENTER, pasted("y\n"), "y\ry\r", "y" + ctrl("j")],
    ids=["enter alone", "other words", "marked paste", "bare paste", "a new line"],
)
def test_only_a_choice_and_enter_answers(seat, keys):
    seat.wish(RUN)
    seat.send(TAB, keys)
    assert not seat.received() and seat.rows()[0].startswith(RUN.text)


def test_words_that_are_no_choice_move_to_the_draft(seat):
    seat.wish(RUN)
    seat.send(TAB, "also the docs", ENTER, "n", ENTER)
    assert [entry.text for entry in seat.received()] == ["n"]
    assert seat.desk.draft.text == "also the docs"
