"""What each event looks like, before any terminal has a say."""

import pytest

from codehamr import Call, Diff, Result, Status, Verdict, event_lines, printable


def rows(event):
    return [" ".join("".join(text for _, text in line).split()) for line in event_lines(event)]


def test_a_verified_turn_shows_its_check_its_receipt_and_the_lines_changed():
    changes = {"changed": ["a.py", "logo.png"], "lines": [(3, 1), None]}
    verdict = Verdict(Status.VERIFIED, "", "pytest -q", "3 passed", red_green=True, **changes)
    assert rows(verdict) == [
        "✓ VERIFIED red → green",
        "│ check pytest -q",
        "│ receipt 3 passed",
        "│ changed a.py +3 -1, logo.png",
    ]


def test_red_tests_and_altered_tests_are_named():
    red = {"still_red": ["pytest", "npm test"], "failures": [(2, 0), (1, None)]}
    assert rows(Verdict(Status.UNVERIFIED, "why", tests_changed=["test_a.py"], **red)) == [
        "✗ UNVERIFIED why",
        "│ tests changed test_a.py",
        "│ still red pytest (2 failing, 0 before the change), npm test (1 failing)",
    ]


@pytest.mark.parametrize("status", Status)
def test_undo_is_mentioned_when_files_changed_and_nothing_vouches_for_them(status):
    unvouched = status not in (Status.VERIFIED, Status.DOCS)
    assert ("/undo" in rows(Verdict(status, changed=["a.py"]))[-1]) == unvouched
    assert "/undo" not in rows(Verdict(status))[-1]


def test_a_docs_turn_says_that_only_prose_changed():
    verdict = Verdict(Status.DOCS, changed=["README.md"], lines=[(2, 0)])
    assert rows(verdict) == ["○ docs only prose was changed", "│ changed README.md +2 -0"]


def test_a_long_list_of_files_is_cut_with_a_count():
    names = [f"file{number}.py" for number in range(100)]
    assert rows(Verdict(Status.VERIFIED, changed=names))[1].endswith("file7.py and 92 more")


@pytest.mark.parametrize(
    ("text", "expected"),
    [("7\ta\n8\t\n9\tb\tc", ["lines 7-9"]), ("a.py\nodd\tname", []), ("", [])],
    ids=["a file", "a folder", "nothing"],
)
def test_a_read_shows_only_its_range(text, expected):
    assert rows(Result("read_file", text, failed=False)) == expected


def test_a_failed_read_shows_why():
    assert rows(Result("read_file", "No such file.", failed=True)) == ["No such file."]


def test_the_models_command_shows_its_end_and_the_users_shows_all():
    output = [*map(str, range(20)), "[exit status 0]"]
    assert rows(Result("bash", "\n".join(output), failed=False)) == ["… 16 more lines", *output[-5:]]
    assert rows(Result("user", "\n".join(output), failed=False)) == output


def test_a_long_diff_is_cut_unless_it_is_asked_about():
    diff = [f"+{number}" for number in range(100)]
    assert rows(Diff(diff, asks=False)) == [*diff[:40], "… 60 more rows"]
    assert rows(Diff(diff, asks=True)) == diff


def test_a_command_of_several_lines_is_shown_whole():
    assert rows(Call("bash", "cd src\n\nmake")) == ["$ cd src", "", "make"]


@pytest.mark.parametrize("character", "\x00\x07\x08\r\x1b\x7f\x9b\u2028\u202e\u2066\udce9", ids=ascii)
def test_a_control_character_is_spelt_out(character):
    assert printable(f"é{character}漢") == f"é{ascii(character)[1:-1]}漢"
