"""What a write or an edit makes of a text: tolerant in finding, exact in writing."""

import random

import pytest

from codehamr import Failure, planned_text

BOM = b"\xef\xbb\xbf"


def planned(before, **arguments):
    text = None if before is None else before.decode(errors="surrogateescape")
    return planned_text(text, arguments).encode(errors="surrogateescape")


EDITS = {
    "inside a line": (b"x = a + b  \n", "a + b", "a * b", b"x = a * b  \n"),
    "bom and crlf": (BOM + b"a\r\nb\r\nc\r\n", "a\nb", "a\nnew\nb", BOM + b"a\r\nnew\r\nb\r\nc\r\n"),
    "one crlf line becomes two": (b"a\r\nb\r\n", "a", "a\nz", b"a\r\nz\r\nb\r\n"),
    "crlf quoted for an lf file": (b"a\nb\n", "a\r\nb", "c\r\nd", b"c\nd\n"),
    "mixed endings": (b"a\r\nb\nc\nd\ne\r\n", "c", "C", b"a\r\nb\nC\nd\ne\r\n"),
    "crlf part of an lf file": (b"a\r\nb\r\nc\nd\ne\n", "a\nb", "a\nB", b"a\r\nB\r\nc\nd\ne\n"),
    "no final newline": (b"  a\r\n  b ", "a\nb", "a\nc", b"  a\r\n  c"),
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
    "two spaces for four": (b"a:\n  b\n", "a:\n    b", "a:\n    c\nd", b"a:\n  c\nd\n"),
    "an empty file": (b"", "", "a\n", b"a\n"),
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
def test_an_edit_finds_tolerantly_and_writes_exactly(before, old, new, after):
    assert planned(before, old_string=old, new_string=new) == after


MISSES = {
    "twice": (b"a = 1\nb\na = 1\n", "a = 1", "a = 2", "1 and 3"),
    "overlapping": (b"aaa\n", "aa", "b", "more than once"),
    "twice, loosely": (b"\tx\n\ty\n-\n  x\n  y\n", "x\ny", "z", "more than once"),
    "no change": (b"a\n", "a", "a", "nothing"),
    "no change but for line endings": (b"a\r\nb\r\n", "a\r\nb", "a\nb", "nothing"),
    "empty quote": (b"a\n", "", "b", "empty"),
    "near miss": (b"pad\n" * 50 + b"total = price + count\n" + b"pad\n" * 50, "total = prize", "", "51\ttotal = price"),
    "empty file": (b"", "a", "b", "not in the file"),
    "a port": (b"ports:\n  - 9090:80\n", "8080:80", "8080:81", "not in the file"),
    "a table": (b"43\tBob\n", "42\tBob", "42\tRob", "not in the file"),
    "one indentation for two": (b"if a:\n    b()\nc()\n", "  b()\n  c()", "  b()\n  d()", "indented"),
    "a flattened block": (b"  if a:\n    b()\n", "if a:\nb()", "if a:\nc()", "indented"),
    "a new level of unknown width": (b"a:\n  b\n", "a:\n    b", "a:\n    b:\n        c", "indented"),
    "a new level left of the margin": (b"a()\nb()\n", "    a()\n    b()", "    a()\nb()", "indented"),
    "a paging mark": (b"a\n", "a", "b\n[more: call read_file with offset=9]", "cannot see"),
    "a stand-in for other encodings": (b"x = 'caf\xe9'\n", "x", "\ufffd", "not UTF-8"),
}


@pytest.mark.parametrize(("before", "old", "new", "words"), MISSES.values(), ids=MISSES)
def test_a_refused_edit_says_why(before, old, new, words):
    with pytest.raises(Failure, match=words):
        planned(before, old_string=old, new_string=new)


def test_a_loose_quote_changes_one_line_and_no_other_byte():
    for seed in range(300):
        rng = random.Random(seed)
        unit, ending, mark = rng.choice(["\t", "  ", "    "]), rng.choice(["\n", "\r\n"]), rng.choice([b"", BOM])
        rows = [(rng.randint(0, 3), f"call_{n}('x')", rng.choice(["", " "])) for n in range(8)]
        first = rng.randrange(6)
        quoted = ["    " * depth + code for depth, code, _ in rows[first : first + 3]]
        if rng.random() < 0.3:
            quoted = [f"{number}\t{line}" for number, line in enumerate(quoted, first + 1)]
        old, target = "\n".join(quoted), f"call_{first + 1}"
        before = mark + "".join(unit * depth + code + space + ending for depth, code, space in rows).encode()
        after = planned(before, old_string=old, new_string=old.replace(target, "changed"))
        expected = before.replace(target.encode(), b"changed")
        assert after in (expected, expected.replace(b"changed('x') ", b"changed('x')")), f"seed {seed}"


REWRITES = {
    "a new file, as given": (None, "a\r\nb\nc", b"a\r\nb\nc"),
    "the mark and line endings stay": (BOM + b"a\r\nb\r\n", "c\nd\n", BOM + b"c\r\nd\r\n"),
    "the mark is not doubled": (BOM + b"a\n", "\ufeffb\n", BOM + b"b\n"),
    "emptied": (b"a\n", "", b""),
    "a table that was numbered before": (b"1\ta\n2\tb\n", "1\ta\n2\tc\n", b"1\ta\n2\tc\n"),
    "a line that had literal breaks before": (rb'"a\nb\nc\nd"', r'"a\nb\nc\ne"', rb'"a\nb\nc\ne"'),
    "literal breaks in code": (b"a\n", 'x = "\\n\\n\\n"\ny = 1\n', b'x = "\\n\\n\\n"\ny = 1\n'),
    "a stand-in that was there": (
        b"[key hidden by codehamr]",
        "[key hidden by codehamr]!",
        b"[key hidden by codehamr]!",
    ),
}


@pytest.mark.parametrize(("before", "content", "after"), REWRITES.values(), ids=REWRITES)
def test_a_rewrite_is_written_in_the_files_manner(before, content, after):
    assert planned(before, content=content) == after


@pytest.mark.parametrize(
    ("before", "content", "words"),
    [
        (b"a\n\nb\n", "1\ta\n2\t\n3\tc\n", "number"),
        (b"a\n\nb\n", "1\ta\n2\n3\tc", "number"),
        (b"a\n\nb\n", "     1\ta\n     2\t\n     3\tc\n", "number"),
        (b"a\nb\n", r"import os\n\ndef f():\n    pass\n", "literal"),
        (b"a\nb\n", "a\n[more: call read_file with offset=2]", "cannot see"),
        (b"a\nb\n", "a\n[… 1,234 bytes left out …]\nb", "cannot see"),
        (b"a\nb\n", "a [… dropped to save room …] b", "cannot see"),
        (b"caf\xe9\nx = 1\n", "caf\ufffd\nx = 2\n", "not UTF-8"),
    ],
    ids=["listing", "trimmed listing", "cat -n", "literal breaks", "page", "cut output", "stub", "other encoding"],
)
def test_a_rewrite_that_copies_what_was_only_shown_is_sent_back(before, content, words):
    with pytest.raises(Failure, match=words):
        planned(before, content=content)
