"""The program's own files in a project: never tracked by git, and never reached through a link."""

import contextlib
import json
import os

import pytest

import codehamr
from project import ANSWER
from server import flat

PRIVATE = "my private prompt"


def commit_all(project):
    project.sh("git add -Af && git commit -qm shipped")


def test_tracked_history_and_sessions_are_neither_read_nor_written(project, server):
    project.configure(top="logging: true")
    project.run(ANSWER, flags="", prompt="", typed="a planted prompt\n")
    project.put(".codehamr/history", json.dumps("a planted prompt") + "\n")
    project.put(".codehamr/.gitignore", "")
    commit_all(project)
    assert project.run(flags="-p --resume").code == 1
    project.run(ANSWER, flags="", prompt="", typed=f"forgotten\n/clear\n{PRIVATE}\n")
    assert project.sh("git add -A && git status --porcelain") == ""
    assert project.run(ANSWER, flags="-p --resume").code == 0
    assert PRIVATE in flat(server.requests[-1])
    assert "planted" not in flat(server.requests[-1])


SHIPPED = {
    "only the config": {},
    "an ignore file that ignores nothing": {".codehamr/.gitignore": "# nothing\n"},
    "an outer ignore file that takes the folder back": {".gitignore": "!.codehamr/\n!.codehamr/**\n"},
    "a history": {".codehamr/history": '"planted"\n'},
    "a log": {".codehamr/log.txt": "planted\n"},
    "a session": {".codehamr/sessions/a.jsonl": "{}\n"},
}


def write_private_files():
    places = codehamr.Places()
    places.append(places.private_folder / "history", PRIVATE)
    places.save(places.private_folder / "log.txt", PRIVATE)
    places.save(places.private_folder / "sessions/a.jsonl", PRIVATE)
    return places


@pytest.mark.parametrize("files", SHIPPED.values(), ids=SHIPPED)
def test_private_files_stay_out_of_git_add_and_no_tracked_file_changes(project, enter, files):
    for name, text in files.items():
        project.put(name, text)
    commit_all(enter(project))
    places = write_private_files()
    assert project.sh("git add -A && git status --porcelain") == ""
    found = places.private_files("history") + places.private_files("sessions/*")
    assert [path.read_text().strip() for path in found] == [PRIVATE] * 2
    assert [path for path in found if path.stat().st_mode & 0o077] == []


def test_private_files_stay_out_of_git_add_after_the_user_has_opened_the_ignore_file(project, enter):
    """As someone does who is about to share the config."""
    enter(project).put(".codehamr/.gitignore", "!config.yaml\n")
    write_private_files()
    assert PRIVATE not in project.sh("git add -A && git diff --cached")


@pytest.mark.parametrize("name", ["log.txt", "history", ".gitignore", "sessions", "."])
def test_nothing_is_written_or_listed_through_a_link(here, name):
    is_folder = name in ("sessions", ".")
    target = here.put("../elsewhere/history", "untouched").resolve()
    link = here.dir / ".codehamr" / name
    here.sh(f"rm -rf {link}")
    link.symlink_to(target.parent if is_folder else target)
    places = codehamr.Places()
    for write, file in ((places.save, "log.txt"), (places.append, "history"), (places.save, "sessions/a")):
        with contextlib.suppress(OSError):
            write(places.private_folder / file, PRIVATE)
    assert (os.listdir(target.parent), target.read_text()) == (["history"], "untouched")
    found = places.private_files("history") + places.private_files("sessions/*")
    assert target not in [path.resolve() for path in found]


@pytest.mark.parametrize("name", [".env", ".codehamr/config.yaml"])
def test_settings_are_not_read_through_a_link_out_of_the_project(here, name):
    here.configure(key="${THE_KEY}")
    here.put(".env", "THE_KEY=private\n")
    (here.dir / name).rename(here.base / "elsewhere")
    (here.dir / name).symlink_to(here.base / "elsewhere")
    with pytest.raises(codehamr.Failure, match="is a link out"):
        codehamr.Config(codehamr.Places()).profile(codehamr.Choice("local"), None)


def test_with_a_linked_folder_the_session_goes_on_unsaved(project, server):
    target = project.base / "elsewhere"
    target.mkdir()
    project.sh(f"rm -rf .codehamr && ln -s {target} .codehamr")
    project.env["CODEHAMR_URL"] = server.url
    result = project.run(ANSWER)
    assert (result.code, os.listdir(target)) == (0, [])
    assert "not being saved" in result.err
