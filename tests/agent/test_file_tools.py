"""read_file, write_file and edit_file on real files."""

import os
import re

import pytest

from project import ANSWER, GIVE_UP, Project
from seat import Seat
from server import edit, outputs, read, write

BOM = b"\xef\xbb\xbf"


@pytest.fixture
def project(tmp_path, server):
    """The file tools need no git."""
    return Project(tmp_path.resolve(), server, git=False)


def result_of(project, *calls):
    return Seat(project).result_of(*calls)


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
    shown = Seat(project).turn(write(path, "one\r\ntwo ✓"))
    assert project.get(os.path.normpath(path)) == "one\r\ntwo ✓".encode()
    assert f"{os.path.normpath(path)} +2 -0" in shown


def test_a_new_file_follows_the_umask(project):
    project.run(write("new", "x"), GIVE_UP, umask=0o027)
    assert (project.dir / "new").stat().st_mode & 0o777 == 0o640


def test_a_rewrite_keeps_the_mark_and_line_endings(project):
    project.put("it", BOM + b"a\r\nb\r\n")
    result_of(project, read("it"), write("it", "c\nd\n"))
    assert project.get("it") == BOM + b"c\r\nd\r\n"


def test_a_rewrite_that_loses_most_lines_shows_the_loss(project):
    project.put("it", "".join(f"old {number}\n" for number in range(300)))
    result = project.run(read("it"), write("it", "new\n" * 5), GIVE_UP, flags="", typed="y\n")
    assert re.search(r"\b5\b.*\b300\b|\b300\b.*\b5\b", project.results[1])
    assert len(re.findall(r"(?m)^\s*-.* old \d+$", result.out)) == 300


def test_a_line_that_was_cut_for_reading_is_not_written_back(project):
    before = project.put("it", "x" * 100_000 + "\n").read_bytes()
    result_of(project, read("it"), lambda request: write("it", numbered(outputs(request)[-1])[0][1]))
    assert project.get("it") == before
    assert "cannot see" in project.results[1]


def test_a_file_that_holds_a_stand_in_can_still_be_edited(project):
    project.put("it", "[key hidden by codehamr]\na\n")
    result_of(project, edit("it", "\na", "\nb"))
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
    result_of(project, read("link"), call)
    assert (project.dir / "link").is_symlink()
    assert (script.read_text(), script.stat().st_mode & 0o777) == ("echo new\n", 0o755)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can write to another user's file")
def test_an_edit_by_root_keeps_the_owner(project):
    file = project.put("it", "a\n")
    os.chown(file, 1234, 5678)
    result_of(project, edit("it", "a", "b"))
    assert (file.read_text(), file.stat().st_uid, file.stat().st_gid) == ("b\n", 1234, 5678)


def test_edits_in_one_reply_build_on_each_other(project):
    result_of(project, [write("it", "a\n"), edit("it", "a", "b"), edit("it", "b", "c")])
    assert project.get("it") == b"c\n"


def test_a_refused_edit_changes_nothing(project):
    project.put("it", "a\na\n")
    assert "more than once" in result_of(project, edit("it", "a", "b"))
    assert project.get("it") == b"a\na\n"


def test_bytes_that_are_not_utf8_survive_an_edit(project):
    project.put("it", BOM + b"caf\xe9\r\nx = 1\r\n")
    result_of(project, edit("it", "x = 1", "x = 2\ny = 3"))
    assert project.get("it") == BOM + b"caf\xe9\r\nx = 2\r\ny = 3\r\n"


@pytest.mark.parametrize(("content", "word"), [("1\ta\n2\tb\n", "number"), (r"a\nb\nc\nd", "literal")])
def test_an_odd_new_file_is_written_and_the_result_says_so(project, content, word):
    assert word in result_of(project, write("it", content))
    assert project.get("it") == content.encode()


@pytest.mark.parametrize(
    ("path", "meant"),
    [
        ("文档 v2/报告 2024.md", "文档v2/报告2024.md"),
        ("SRC/parser_.py", "src/Parser.py"),
        ("src/parse.py", "src/Parser.py"),
    ],
    ids=["spaces", "case", "typo"],
)
def test_a_path_that_is_nearly_right_gets_the_nearest_name(project, path, meant):
    project.put("文档v2/报告2024.md", "a\n")
    project.put("src/Parser.py", "a\n")
    result_of(project, [read(path), edit(path, "a", "b")])
    assert [f"Did you mean {meant}?" in result for result in project.results] == [True, True]
    assert project.get(meant) == b"a\n"


def test_no_name_is_offered_from_afar_or_from_outside(project):
    (project.base / "outside").mkdir()
    (project.base / "outside/private.txt").write_text("")
    (project.dir / "link").symlink_to("../outside")
    result_of(project, [read(path) for path in ("unrelated.rs", "links/privat.txt", "../outside/privat.txt")])
    assert [result.startswith("Error") for result in project.results] == [True] * 3
    assert "private.txt" not in "".join(project.results)
    assert "Did you mean" not in "".join(project.results)


def test_each_nested_agents_file_is_named_once(project):
    for name in ("AGENTS.md", "api/AGENTS.md", "api/v2/AGENTS.md", "web/AGENTS.md", "api/v2/a.py", "api/b.py"):
        project.put(name, "text\n")
    Seat(project).turn(
        read("shop.py"), [read("api/v2/a.py"), read("api/b.py")], write("web/new/c.js", "x"), edit("api/b.py", "te", "")
    )
    Seat(project, "--resume").turn(read("api/v2/a.py"))
    named = [re.findall(r"\S*AGENTS\.md", result) for result in project.results]
    assert named == [[], ["api/AGENTS.md", "api/v2/AGENTS.md"], [], ["web/AGENTS.md"], [], []]
