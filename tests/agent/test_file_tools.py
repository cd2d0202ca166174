"""read_file, write_file and edit_file on real files."""

import os
import re

import pytest

from project import ANSWER, GIVE_UP
from server import edit, outputs, read, write

BOM = b"\xef\xbb\xbf"


def result_of(project, call):
    project.run(call, GIVE_UP)
    return project.results[0]


def numbered(text):
    return [(int(number), line) for number, line in re.findall(r"(?m)^ *(\d+)\t(.*)$", text)]


@pytest.mark.parametrize(
    ("content", "options", "lines"),
    [
        (b"a\n\nc", {}, [(1, "a"), (2, ""), (3, "c")]),
        (b"a\nb\nc\nd\n", {"offset": 2, "limit": 2}, [(2, "b"), (3, "c")]),
        (b"a\nb\n", {"offset": -3, "limit": 0}, [(1, "a"), (2, "b")]),
        (BOM + "größe\r\nb\r\n".encode(), {}, [(1, "größe"), (2, "b")]),
        (b"caf\xe9\n", {}, [(1, "caf\ufffd")]),
        ("a\fb\u2028c\nd\n".encode(), {}, [(1, "a\fb\u2028c"), (2, "d")]),
        (b"0123456\n" * 99_999 + b"last\n", {"offset": 100_000}, [(100_000, "last")]),
    ],
    ids=["plain", "range", "odd range", "bom and crlf", "latin-1", "only newlines count", "far offset"],
)
def test_a_read_gives_numbered_lines(project, content, options, lines):
    project.put("notes", content)
    assert numbered(result_of(project, read("notes", **options))) == lines


def test_following_the_pages_reads_every_line_once(project):
    lines = [f"line {number} " + "word " * (number % 20) for number in range(1, 2001)]
    project.put("long", "\n".join(lines))
    project.configure(context_size=400_000)

    def next_page(request):
        more = re.search(r"offset=(\d+)", outputs(request)[-1])
        return read("long", offset=int(more[1])) if more else ANSWER

    project.run(read("long"), next_page)
    assert len(project.results) > 1
    assert numbered("\n".join(project.results)) == list(enumerate(lines, 1))


def test_a_huge_line_is_cut_and_the_next_one_follows(project):
    project.put("bundle.js", "x" * 3_000_000 + "\nafter\n")
    text = result_of(project, read("bundle.js"))
    assert len(text) < 50_000
    assert "more" in text
    assert numbered(text)[-1] == (2, "after")


def test_a_folder_is_listed(project):
    project.put("src/größe.py", "")
    project.put("src/deep/hidden.py", "")
    assert result_of(project, read("src")).split() == ["deep/", "größe.py"]


@pytest.mark.parametrize(
    ("setup", "call", "word"),
    [
        (": > it", read("it"), "empty"),
        ("echo a > it", read("it", offset=9), "ends"),
        (":", read("it"), "No such file"),
        (r"printf 'PNG\0\1' > it", read("it"), "binary"),
        ("mkfifo it", read("it"), "special"),
        ("mkfifo it", write("it", "x"), "special"),
        ("mkfifo it", edit("it", "a", "b"), "special"),
        ("mkdir it", write("it", "x"), "folder"),
        ("ln -s it it", read("it"), "link"),
        (":", edit("it", "a", "b"), "write_file"),
        (":", write("shop.py/it", "x"), "Error"),
        (":", write("n" * 300, "x"), "too long"),
        (":", write("nul\0byte", "x"), "Error"),
        (":", write("it", "half a pair \ud83d"), "Error"),
        (":", write("", "x"), "Error"),
        (":", write("it/", ""), "folder"),
    ],
)
def test_what_cannot_be_done_is_a_result_for_the_model(project, setup, call, word):
    project.sh(setup)
    names = sorted(os.listdir(project.dir))
    assert word in result_of(project, call)
    assert sorted(os.listdir(project.dir)) == names


@pytest.mark.parametrize("path", ["a/b/c.txt", "größe/大 小.txt", "-rf", "n" * 250, "./x/../y.txt"], ids=ascii)
def test_a_write_creates_the_file_and_its_folders(project, path):
    verdict = project.run(write(path, "one\r\ntwo ✓"), GIVE_UP).verdict
    assert project.get(os.path.normpath(path)) == "one\r\ntwo ✓".encode()
    assert verdict["changed"] == [os.path.normpath(path)]


def test_a_new_file_follows_the_umask(project):
    project.run(write("new", "x"), GIVE_UP, umask=0o027)
    assert (project.dir / "new").stat().st_mode & 0o777 == 0o640


def test_a_rewrite_keeps_the_mark_and_line_endings(project):
    project.put("it", BOM + b"a\r\nb\r\n")
    project.run(write("it", "c\nd\n"), GIVE_UP)
    assert project.get("it") == BOM + b"c\r\nd\r\n"


def test_a_rewrite_that_loses_most_lines_shows_the_loss(project):
    project.put("it", "".join(f"old {number}\n" for number in range(300)))
    result = project.run(write("it", "new\n" * 5), GIVE_UP, flags="", typed="y\n")
    assert re.search(r"\b5\b.*\b300\b|\b300\b.*\b5\b", project.results[0])
    assert len(re.findall(r"(?m)^\s*-.* old \d+$", result.out)) == 300


EDITS = {
    "inside a line": (b"x = a + b  \n", "a + b", "a * b", b"x = a * b  \n"),
    "bom and crlf": (BOM + b"a\r\nb\r\nc\r\n", "a\nb", "a\nnew\nb", BOM + b"a\r\nnew\r\nb\r\nc\r\n"),
    "one crlf line becomes two": (b"a\r\nb\r\n", "a", "a\nz", b"a\r\nz\r\nb\r\n"),
    "crlf quoted for an lf file": (b"a\nb\n", "a\r\nb", "c\r\nd", b"c\nd\n"),
    "mixed endings": (b"a\r\nb\nc\nd\ne\r\n", "c", "C", b"a\r\nb\nC\nd\ne\r\n"),
    "crlf part of an lf file": (b"a\r\nb\r\nc\nd\ne\n", "a\nb", "a\nB", b"a\r\nB\r\nc\nd\ne\n"),
    "no final newline": (b"a\r\n  b ", "a\nb", "a\nc", b"a\r\n  c"),
    "latin-1 elsewhere": (b"caf\xe9\nx = 1\n", "x = 1", "x = 2", b"caf\xe9\nx = 2\n"),
    "tabs": (
        b"def f():\n\tif a:\n\t\tb()\n",
        "    if a:\n        b()",
        "    if a:\n        while c:\n            b()",
        b"def f():\n\tif a:\n\t\twhile c:\n\t\t\tb()\n",
    ),
    "deeper": (
        b"    if a:\n        b()\n",
        "if a:\n    b()",
        "if a:\n    c()\nd()",
        b"    if a:\n        c()\n    d()\n",
    ),
    "deeper, one line": (b"        a()\n", "    a()", "    a()\n    b()", b"        a()\n        b()\n"),
    "an exact match that begins inside the indentation": (
        b"        if a:\n            b()\n",
        "    if a:\n            b()",
        "    if a:\n            b()\n    c()",
        b"        if a:\n            b()\n    c()\n",
    ),
    "deleted lines, the first quoted too shallow": (b"a\n    b\n    c\nd\n", "  b\n    c\n", "", b"a\nd\n"),
    "a deleted line, quoted without its indentation": (b"a\r\n  b\r\nd\r\n", "b\n", "", b"a\r\nd\r\n"),
    "the first of two lines goes": (b"    b\n    c\n", "b\n    c", "    c", b"    c\n"),
    "two closing braces": (b"  }\n}\n", "}\n}", "}\n  a\n}", b"  }\n  a\n}\n"),
    "two spaces for four": (b"a:\n  b\n", "a:\n    b", "a:\n    b:\n        c", b"a:\n  b:\n    c\n"),
    "curly quotes in the quote": ('# “x” – y \nf("a")\n'.encode(), "f(“a”)", "f(1)", "# “x” – y \nf(1)\n".encode()),
    "curly quotes in both texts": (b'x = f("a")\n', "f(“a”)", "f(“b”)", b'x = f("b")\n'),
    "curly quotes in whole lines": (b'f("a")\n', "f(“a”)", "f(“b”)", b'f("b")\n'),
    "curly quotes in the file": ("it’s\nb\n".encode(), "it's\nb", "it's\nc", "it’s\nc\n".encode()),
    "trailing spaces": (b"a  \nb  \nc  \n", "a\nb", "a\nB", b"a  \nB\nc  \n"),
    "line numbers": (b"a\n  b\n\nc\n", "2\t  b\n3\t\n4\tc", "2\t  B\n3\t\n4\tc", b"a\n  B\n\nc\n"),
    "line numbers with arrows": (b"a\nb\n", "   1→a\n   2→b", "   1→a\n   2→c", b"a\nc\n"),
    "line numbers in the old text alone": (b"a\nb\n", "1\ta\n2\tb", "a\n404: gone\n7", b"a\n404: gone\n7\n"),
    "numbers that are content": (b"1\tone\n2\ttwo\n", "2\ttwo", "3\tthree", b"1\tone\n3\tthree\n"),
    "first line without its indentation": (
        b"    if a: \n        b()\n",
        "if a:\n        b()",
        "if c:\n        while d:\n            b()",
        b"    if c:\n        while d:\n            b()\n",
    ),
    "deleted line": (b"a\n\tb\nc\n", "    b\n", "", b"a\nc\n"),
    "only the indentation changes": (b"if a:\nb()\n", "if a:\nb()", "if a:\n    b()", b"if a:\n    b()\n"),
    "backslashes": (b"a\n", "a", r"\1 \g<0> $&", rb"\1 \g<0> $&" + b"\n"),
    "an exact match beats loose ones": (b"a  \nb\n-\na\nb\n", "a\nb", "c", b"a  \nb\n-\nc\n"),
}


@pytest.mark.parametrize(("before", "old", "new", "after"), EDITS.values(), ids=EDITS)
def test_an_edit_finds_tolerantly_and_writes_exactly(project, before, old, new, after):
    project.put("it", before)
    said = result_of(project, edit("it", old, new))
    assert project.get("it") == after, said


@pytest.mark.parametrize(
    ("before", "old", "new", "words"),
    [
        ("a = 1\nb\na = 1\n", "a = 1", "a = 2", "1 and 3"),
        ("aaa\n", "aa", "b", "more than once"),
        ("\tx\n\ty\n-\n  x\n  y\n", "x\ny", "z", "more than once"),
        ("a\n", "a", "a", "nothing"),
        ("a\n", "", "b", "empty"),
        ("pad\n" * 50 + "total = price + count\n" + "pad\n" * 50, "total = prize + count", "", "51\ttotal = price"),
        ("", "a", "b", "not in the file"),
        ("ports:\n  - 9090:80\n", "8080:80", "8080:81", "not in the file"),
        ("43\tBob\n", "42\tBob", "42\tRob", "not in the file"),
    ],
    ids=[
        "twice",
        "overlapping",
        "twice, loosely",
        "no change",
        "empty quote",
        "near miss",
        "empty file",
        "a port",
        "a table",
    ],
)
def test_a_refused_edit_says_why_and_changes_nothing(project, before, old, new, words):
    project.put("it", before)
    assert words in result_of(project, edit("it", old, new))
    assert project.get("it") == before.encode()


def test_a_rewrite_cannot_turn_other_encodings_into_stand_ins(project):
    project.put("it", b"caf\xe9\nx = 1\n")
    assert "not UTF-8" in result_of(project, write("it", "caf\ufffd\nx = 2\n"))
    assert project.get("it") == b"caf\xe9\nx = 1\n"


def test_a_line_that_was_cut_for_reading_is_not_written_back(project):
    before = project.put("it", "x" * 100_000 + "\n").read_bytes()
    project.run(read("it"), lambda request: write("it", numbered(outputs(request)[-1])[0][1]), GIVE_UP)
    assert project.get("it") == before
    assert "cannot see" in project.results[1]


def test_a_file_that_holds_a_stand_in_can_still_be_edited(project):
    project.put("it", "[key hidden by codehamr]\na\n")
    project.run(edit("it", "\na", "\nb"), GIVE_UP)
    assert project.get("it") == b"[key hidden by codehamr]\nb\n"


def test_a_change_to_the_last_line_break_shows_in_the_diff(project):
    project.put("it", "a\n")
    assert "no line break" in project.run(write("it", "a"), GIVE_UP, flags="", typed="y\n").out


def test_a_utf16_file_is_named_and_left_alone(project):
    before = project.put("it", "a = 1\n".encode("utf-16")).read_bytes()
    assert "UTF-16" in result_of(project, edit("it", "a", "b"))
    assert project.get("it") == before


@pytest.mark.parametrize("call", [edit("link", "old", "new"), write("link", "echo new\n")], ids=["edit", "write"])
def test_a_change_through_a_link_keeps_the_link_and_the_mode(project, call):
    script = project.put("bin/run", "echo old\n")
    script.chmod(0o755)
    (project.dir / "link").symlink_to("bin/run")
    project.run(call, GIVE_UP)
    assert (project.dir / "link").is_symlink()
    assert (script.read_text(), script.stat().st_mode & 0o777) == ("echo new\n", 0o755)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can write to another user's file")
def test_an_edit_by_root_keeps_the_owner(project):
    file = project.put("it", "a\n")
    os.chown(file, 1234, 5678)
    project.run(edit("it", "a", "b"), GIVE_UP)
    assert (file.read_text(), file.stat().st_uid, file.stat().st_gid) == ("b\n", 1234, 5678)


def test_edits_in_one_reply_build_on_each_other(project):
    project.run([write("it", "a\n"), edit("it", "a", "b"), edit("it", "b", "c")], GIVE_UP)
    assert project.get("it") == b"c\n"
