"""write_file drops no line that the model has not seen, and refuses nothing else."""

import pytest

from project import Project
from seat import Seat
from server import bash, edit, flat, read, write

TEXT = "import os\n\n\ndef first():\n\treturn -1\n- a list item\n12:30 lunch\ndef last(): ..."
REWRITE = write("it", "new\n")


@pytest.fixture
def project(tmp_path, server):
    made = Project(tmp_path.resolve(), server, git=False)
    made.put("it", TEXT)
    return made


def is_refused(seat, *steps):
    return "not seen" in seat.result_of(*steps)


def shrink(seat, gone):
    """Fills a small window until this text has left the conversation."""
    for number in range(12):
        seat.project.put(f"filler{number}", f"filler {number} and some words\n" * 150)
    assert "Made room" in seat.turn(*(read(f"filler{number}") for number in range(12)))
    assert gone not in flat(seat.project.server.requests[-1])


UNSEEN = {
    "never read": [REWRITE],
    "emptied": [write("it", "")],
    "the first page": [read("it", limit=4), REWRITE],
    "the last page": [read("it", offset=2), REWRITE],
    "head": [bash("head -n 5 it"), REWRITE],
    "grep": [bash("grep -n def it"), REWRITE],
    "only edited": [edit("it", "import os", "import re"), REWRITE],
    "read in the same reply": [[read("it"), REWRITE]],
    "cat in the same reply": [[bash("cat it"), REWRITE]],
    "a second try": [REWRITE, REWRITE],
    "grown by a command": [read("it"), bash("seq 100 103 >> it"), REWRITE],
}


@pytest.mark.parametrize("steps", UNSEEN.values(), ids=UNSEEN)
def test_unseen_lines_stay_and_the_model_is_told_what_to_do(project, steps):
    result = Seat(project).result_of(*steps)
    assert all(words in result for words in ("not seen", "Read", "edit_file"))
    assert b"def last(): ..." in project.get("it")


SEEN = {
    "a whole read": [read("it")],
    "two pages": [read("it", limit=4), read("it", offset=5)],
    "cat": [bash("cat it")],
    "cat -n": [bash("cat -n it")],
    "grep -rn": [bash("grep -Hn '' it")],
    "a read and its own edits": [read("it"), edit("it", "first", "second"), edit("it", "    return -1", "    pass")],
    "its own write": [bash("rm it"), write("it", "mine\n  too\n"), edit("it", "ine", "ore")],
    "read under another name": [bash("mv it other"), read("other"), bash("mv other it")],
    "a blank file": [bash("printf '\\n  \\n' > it")],
}


@pytest.mark.parametrize("steps", SEEN.values(), ids=SEEN)
def test_what_was_seen_may_go(project, steps):
    assert not is_refused(Seat(project), *steps, REWRITE)
    assert project.get("it") == b"new\n"


@pytest.mark.parametrize("look", [read("it"), bash("cat it")], ids=["read", "cat"])
@pytest.mark.parametrize(
    "content",
    [b"\xef\xbb\xbfa\r\nb\r\n", b"caf\xe9\nb\n", b"a\n\x0c\nb\n", b"1\tone\n22\n+x\n"],
    ids=["bom and crlf", "latin-1", "form feed", "like a listing"],
)
def test_a_whole_look_at_an_odd_file_is_enough(project, look, content):
    project.put("it", content)
    assert not is_refused(Seat(project), look, REWRITE)


def test_a_rewrite_that_drops_nothing_needs_no_read(project):
    assert not is_refused(Seat(project), write("it", f"{TEXT}\nmore\n"))


def test_two_writes_in_one_reply_build_on_each_other(project):
    assert not is_refused(Seat(project), [write("new", "draft\n"), write("new", "final\n")])


def test_the_middle_of_cut_output_is_unseen(project):
    project.put("it", "".join(f"row {number}\n" for number in range(20_000)))
    assert is_refused(Seat(project), bash("cat it"), REWRITE)


def test_what_the_user_saved_since_the_read_stays_until_it_is_read(project):
    seat = Seat(project)
    seat.turn(read("it"))
    project.put("it", f"{TEXT}\ndef mine(): ...\n")
    assert is_refused(seat, write("it", TEXT))
    assert b"mine" in project.get("it")
    assert not is_refused(seat, read("it"), write("it", TEXT))


def test_resumes_remember_what_was_seen_and_no_more(project):
    project.put("other", "one\ntwo\n")
    Seat(project).turn(read("it"), read("other", limit=1), write("own", "mine\ntoo\n"))
    Seat(project, "--resume").turn()
    seat = Seat(project, "--resume")
    assert [is_refused(seat, write(name, "new\n")) for name in ("it", "own", "other")] == [False, False, True]


def test_a_shrink_forgets_neither_way(project):
    project.configure(context_size=8192)
    project.put("other", "one\ntwo\n")
    project.put("it", "".join(f"row {number}\n" for number in range(100)))
    seat = Seat(project)
    seat.turn(read("it"), read("other", limit=1))
    shrink(seat, gone="row 50")
    assert [is_refused(seat, write(name, "new\n")) for name in ("it", "other")] == [False, True]


def test_after_clear_nothing_was_seen(project):
    seat = Seat(project)
    seat.turn(read("it"))
    seat.enter("/clear")
    assert is_refused(seat, REWRITE)
