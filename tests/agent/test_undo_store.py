"""Where undo's copies live: privately, within limits of size and age, and with a clear word when that fails."""

import errno
import os
import shutil
import time

import pytest

import codehamr
from project import FIX
from seat import Seat
from server import bash, read, write
from trees import contents, kept, tree

WORK = b"an afternoon's work\n"


def stored(project):
    return [data for _, data in tree(project.home / "undo").values()]


def age_store(project, days):
    then = time.time() - days * 86_400
    for path in (project.home / "undo").rglob("*"):
        os.utime(path, (then, then))


def break_store(patch, project, number):
    """As a full or read-only disk under the user's folder would."""

    def refusing(function, at):
        def call(*arguments, **options):
            if str(arguments[at]).startswith(str(project.home)):
                raise OSError(number, os.strerror(number), str(arguments[at]))
            return function(*arguments, **options)

        return call

    patch.setattr(codehamr, "create", refusing(codehamr.create, 0))
    patch.setattr(shutil, "copyfile", refusing(shutil.copyfile, 1))


def test_the_store_is_private_and_outside_the_project(project):
    project.put("draft", WORK).chmod(0o666)
    former = os.umask(0)
    try:
        seat = Seat(project)
        seat.turn(bash("echo x > draft"))
        assert all(path.stat().st_mode & 0o077 == 0 for path in project.home.rglob("*"))
        seat.undo()
    finally:
        os.umask(former)
    assert all(path.stat().st_mode & 0o077 == 0 for path in project.home.rglob("*") if path.is_dir())
    assert WORK in stored(project)
    assert not any(WORK in data for _, data in contents(project.dir / ".codehamr"))


def test_a_call_that_only_looks_keeps_nothing(project):
    project.put("draft", WORK)
    Seat(project).turn(read("draft"), bash("ls -la && cat draft | head -3"), bash("git status; git diff; grep -r x ."))
    assert not (project.home / "undo").exists()


def test_files_that_git_can_restore_or_ignores_are_not_copied(project, monkeypatch):
    monkeypatch.setattr(codehamr, "SMALL_PROJECT_FILES", 0)
    project.put(".gitignore", ".env\n")
    project.commit()
    project.put(".env", "TOKEN=secret\n")
    project.put("draft", WORK)
    Seat(project).turn(bash("mkdir folder"))
    assert WORK in stored(project)
    assert project.get("shop.py") not in stored(project)
    assert b"TOKEN=secret\n" not in stored(project)


def test_a_store_inside_the_project_does_not_keep_itself(project):
    project.env["CODEHAMR_HOME"] = str(project.dir / "settings")
    seat = Seat(project)
    assert "settings" not in seat.turn(bash("rm shop.py"), bash("echo x > new"))
    assert seat.undo().startswith("Undone: new, shop.py.")


@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_KEPT_FILE_BYTES", 500), ("MAX_KEPT_BYTES", 500), ("MAX_KEPT_FILES", 3)]
)
def test_past_a_limit_the_user_is_told_what_cannot_be_taken_back(project, monkeypatch, limit, value):
    monkeypatch.setattr(codehamr, limit, value)
    os.utime(project.put("big", "x" * 1000), (1, 1))
    project.put("draft", WORK)
    seat = Seat(project)
    assert "may not be able to take back big:" in seat.turn(bash("echo x > big; rm draft"))
    assert "big (" in seat.undo()
    assert (project.get("big"), project.get("draft")) == (b"x\n", WORK)


def test_a_renamed_file_too_big_to_keep_stays_in_the_project(project, monkeypatch):
    monkeypatch.setattr(codehamr, "MAX_KEPT_FILE_BYTES", 500)
    project.put("big", "x" * 1000)
    seat = Seat(project)
    seat.turn(bash("mv big moved"))
    shown = seat.undo()
    assert b"x" * 1000 in [data for _, data in contents(project.dir)], shown


@pytest.mark.parametrize(("days", "is_kept"), [(codehamr.KEEP_DAYS - 1, True), (codehamr.KEEP_DAYS + 1, False)])
def test_copies_expire(project, days, is_kept):
    project.put("draft", WORK)
    Seat(project).turn(bash("rm draft"))
    age_store(project, days)
    seat = Seat(project, "--resume")
    seat.turn(FIX)
    assert (WORK in stored(project)) == is_kept
    seat.undo()
    assert b"price + count" in project.get("shop.py")
    assert ("Undone: draft" in seat.undo()) == is_kept == (project.dir / "draft").exists()


def test_over_its_size_the_store_drops_the_oldest_first(project, monkeypatch):
    monkeypatch.setattr(codehamr, "MAX_STORE_BYTES", 15_000)
    project.put("first", "1" * 10_000)
    seat = Seat(project)
    seat.turn(bash("rm first"))
    age_store(project, 1)
    project.put("second", "2" * 10_000)
    seat.turn(bash("rm second"))
    assert sum(map(len, stored(project))) <= 15_000
    assert "Undone: second" in seat.undo()
    assert "first (" in seat.undo()


def test_a_damaged_copy_is_never_put_back(project):
    project.put("draft", WORK)
    seat = Seat(project)
    seat.turn(bash("echo x > draft"))
    (project.home / "undo/objects" / codehamr.digest_of(WORK)).write_bytes(WORK[:5])
    assert "draft (" in seat.undo()
    assert project.get("draft") == b"x\n"


def test_a_torn_record_costs_no_other(project):
    before = tree(project.dir)
    Seat(project).turn(FIX, write("new", "x"))
    [journal] = (project.home / "undo/turns").rglob("*.jsonl")
    journal.write_bytes(b'{"changes": [7]}\n\xff\n' + journal.read_bytes() + b'{"changes": [["sh')
    Seat(project, "--resume").undo()
    assert tree(project.dir) == before


def test_with_a_full_store_work_goes_on_and_the_user_is_told(project, monkeypatch):
    project.put("draft", WORK)
    break_store(monkeypatch, project, errno.ENOSPC)
    seat = Seat(project)
    shown = seat.turn(bash("echo x > draft"))
    assert "may not be able to take back draft" in shown
    assert os.strerror(errno.ENOSPC) in shown
    assert "draft (" in seat.undo()
    assert project.get("draft") == b"x\n"


def test_once_there_is_room_again_the_users_work_is_kept(project, monkeypatch):
    project.put("draft", WORK)
    time.sleep(2)  # a younger file is read again at every scan anyway
    seat = Seat(project)
    with monkeypatch.context() as patch:
        break_store(patch, project, errno.ENOSPC)
        seat.turn(bash("echo x > new"))
    seat.turn(bash("rm draft"))
    assert "Undone: draft" in seat.undo()
    assert project.get("draft") == WORK


def test_a_file_in_the_stores_place_is_named(project):
    project.home.mkdir()
    (project.home / "undo").write_text("")
    assert f"{project.home / 'undo'} cannot be written" in Seat(project).turn(FIX)
    assert b"price * count" in project.get("shop.py")


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS], ids=errno.errorcode.get)
def test_an_undo_that_cannot_keep_what_it_replaces_waits_until_it_can(project, monkeypatch, number):
    before = tree(project.dir)
    seat = Seat(project)
    seat.turn(FIX, write("new", "x"))
    after = contents(project.dir)
    with monkeypatch.context() as patch:
        break_store(patch, project, number)
        assert os.strerror(number) in seat.undo()
    assert contents(project.dir) == after
    shown = seat.undo()
    assert tree(project.dir) == before
    assert after <= contents(project.dir) | kept(shown)
