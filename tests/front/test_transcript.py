"""How streamed text and events become finished rows of a given width."""

import pytest

from codehamr import Delta, Result, Status, Stream, Transcript, Verdict, width_of, wrap


def finished(canvas, *events):
    transcript = Transcript(canvas)
    for event in events:
        transcript.take(event)
        transcript.flow()
    transcript.end_stream()
    return transcript.finished


def streamed(canvas, text, size=1):
    pieces = (text[at : at + size] for at in range(0, len(text), size))
    return finished(canvas, *(Delta(Stream.TEXT, piece) for piece in pieces))


def plain(lines):
    return ["".join(text for _, text in line) for line in lines]


@pytest.mark.parametrize("width", [7, 20, 21, 79])
def test_wrapping_keeps_words_whole_and_loses_no_wide_character(width):
    words, wide = [f"word{number}" for number in range(30)], "漢字🙂" * 20
    assert " ".join(wrap(" ".join(words), width)).split() == words
    assert "".join(wrap(wide, width)) == wide
    assert max(map(width_of, wrap(f"{' '.join(words)} {wide}", width))) <= width


def test_a_list_item_hangs_under_its_text():
    assert wrap("- one two three four", 11) == ["- one two", "  three", "  four"]


def test_a_marked_span_stays_on_one_row():
    assert wrap("run `make all` now", 12) == ["run", "`make all`", "now"]


def test_the_rows_do_not_depend_on_how_the_text_was_cut(canvas):
    text = "# Plan\n\n" + "Some **bold words** and `code here`. " * 9 + "\n```\nx = 1\n\ny = 2\n```\nEnd."
    assert streamed(canvas, text, 1) == streamed(canvas, text, 7) == streamed(canvas, text, 9999)


def test_stars_that_mark_nothing_are_shown(canvas):
    lines = ["It returns 2 ** 8.", "Pass **kwargs on.", "Match src/**/*.py there."]
    assert plain(streamed(canvas, "\n".join(lines))) == lines


def test_fenced_code_is_not_wrapped_so_that_it_copies_whole(canvas):
    lines = ["```", "call(" + "argument, " * 20 + ")", "```"]
    assert plain(streamed(canvas, "\n".join(lines))) == lines


def test_a_verdicts_long_row_flows_on_under_itself(canvas):
    names = [f"src/module_{number}.py" for number in range(8)]
    _, first, *rest = plain(finished(canvas, Verdict(Status.VERIFIED, changed=names)))
    assert rest and {row.index("src/") for row in rest} == {first.index("src/")}
    assert max(map(len, [first, *rest])) <= canvas.width


def test_a_result_fits_the_window_and_keeps_its_last_line_whole(canvas):
    last = "Error: " + " ".join(["nothing was written"] * 6)
    rows = plain(finished(canvas, Result("bash", f"{'=' * 80}\n{last}", failed=True)))
    assert max(map(len, rows)) <= canvas.width
    assert " ".join(" ".join(rows).split()).endswith(last)
