"""Tab on commands, profiles, models and paths."""

import pytest

import codehamr
from screen import ENTER, LEFT, TAB, Screen, ctrl, offer, prompts

COMMANDS = "/diff /undo /resume /models /model /clear /cost /help /exit".split()


def cycle(screen, typed, *drafts):
    screen.send(ctrl("u"), typed)
    for draft in drafts:
        screen.send(TAB)
        screen.see_draft(f"{draft}|")


def test_tab_cycles_through_every_command_and_starts_over(project):
    with Screen(project) as screen:
        screen.type("/")
        screen.see_status("  ".join(COMMANDS))
        cycle(screen, "/", *COMMANDS, COMMANDS[0])
        cycle(screen, "/he", "/help")


def test_tab_completes_profiles_and_models(project, server):
    offer(server, "scripted", "qwen:7b", "qwen:32b")
    with Screen(project) as screen:
        screen.turn("go")
        cycle(screen, "/models ", "/models local", "/models --default")
        cycle(screen, "/model qw", "/model qwen:7b", "/model qwen:32b", "/model qwen:7b")


def test_tab_completes_the_path_before_the_cursor(project, server):
    project.put("src/cart/tax.py", "")
    with Screen(project) as screen:
        cycle(screen, "see s", "see shop.py", "see src/", "see shop.py")
        screen.see_status("shop.py  src/")
        cycle(screen, "!cat sr", "!cat src/", "!cat src/cart/", "!cat src/cart/tax.py")
        cycle(screen, "/tmp is full, see sh", "/tmp is full, see shop.py")
        screen.send(ctrl("u"), "fix te now", LEFT * 4, TAB)
        screen.see_draft("fix test_shop.py| now")
        screen.send(ENTER)
        screen.see_verdict()
    assert prompts(server.requests[0]) == ["fix test_shop.py now"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a", ["a.py", "ab/"]),
        ("ab/", ["ab/c.py"]),
        ("./a.", ["./a.py"]),
        ("ab/.", ["ab/.hidden"]),
        ("ab/../a.", ["ab/../a.py"]),
        ("~/a.", ["~/a.py"]),
        ("one\n`a.", ["one\n`a.py"]),
        ("(@a.", ["(@a.py"]),
        ("", []),
        ("a ", []),
        ("A", []),
        ("*", []),
        ("absent/a", []),
        ("a.py/", []),
        ("a\0/", []),
    ],
)
def test_paths_that_start_with_the_last_word(tmp_path, monkeypatch, text, expected):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "ab").mkdir()
    for name in ("a.py", "ab/c.py", "ab/.hidden"):
        (tmp_path / name).touch()
    assert codehamr.path_completions(text, tmp_path) == expected
