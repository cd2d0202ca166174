"""`--update` and the notice of a new release, for each form, against a loopback release server."""

import contextlib
import os
import select
import subprocess
import sys
import threading
import time

import pytest

from releases import CURRENT, FORMS, FUTURE, ROOT, STAMP, WINDOWS, Site, needs_posix, one_worker, without_write_access
from server import ModelServer, bash, outputs, say, write
from smoke import make_project

pytestmark = one_worker
SCRIPT = "codehamr.py"
UNLIKE_FORMS = FORMS[::2]  # once it has found its asset, the zipapp updates as the script does


@pytest.fixture
def site(tmp_path, tmp_path_factory):
    with Site(tmp_path, tmp_path_factory) as site:
        site.publish(FUTURE)
        make_project(tmp_path, site)
        yield site


class Session:
    """An interactive session on a pseudo-terminal, left with /exit."""

    def __init__(self, site, command):
        self.site, self.shown = site, b""
        self.terminal, end = os.openpty()
        options = {"cwd": site.folder, "env": {**site.env, "TERM": "dumb"}, "start_new_session": True}
        self.process = subprocess.Popen([*command, "--yolo"], stdin=end, stdout=end, stderr=end, **options)
        os.close(end)

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        try:
            if not failure:
                os.write(self.terminal, b"/exit\n")
                self.until(lambda: self.process.poll() is not None)
                assert self.process.returncode == 0 and b"Traceback" not in self.shown, self.shown
        finally:
            self.process.terminate()
            os.close(self.terminal)
            self.process.wait()

    def until(self, condition):
        deadline = time.monotonic() + 45  # shorter than the server's longest hold
        while not condition():
            assert time.monotonic() < deadline, self.shown
            if select.select([self.terminal], [], [], 0.02)[0]:
                with contextlib.suppress(OSError):  # the other end has closed
                    self.shown += os.read(self.terminal, 65536)

    def turn(self, *calls):
        answer = f"Answer {len(self.site.requests)}."
        self.site.script(*calls, say(f"{answer}\nUnverified: no check."))
        os.write(self.terminal, b"Go on.\n")
        self.until(lambda: b"unverified" in self.shown.partition(answer.encode())[2].lower())


@pytest.mark.parametrize("form", FORMS)
def test_update_replaces_the_program(site, form):
    command = site.place(form, CURRENT)
    result = site.run(*command, "--update")
    assert result.returncode == 0 and FUTURE in result.stdout + result.stderr, result
    assert site.holds_only(form, FUTURE)
    assert site.run(*command, "--version").stdout == f"codehamr {FUTURE}\n"


@needs_posix
@pytest.mark.parametrize("form", FORMS[1:])
def test_update_through_a_link_on_path_replaces_the_file_behind_it(site, form):
    site.place(form, CURRENT)
    link = site.folder / "links" / "hamr"
    link.parent.mkdir()
    link.symlink_to(site.target)
    site.env["PATH"] = f"{link.parent}:{site.env['PATH']}"
    result = site.run("hamr", "--update")
    assert link.is_symlink() and site.holds_only(form, FUTURE), result
    assert site.run("hamr", "--version").stdout == f"codehamr {FUTURE}\n"


@pytest.mark.parametrize("form", UNLIKE_FORMS)
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("wrong sum", "SHA-256"),
        ("no sum", "SHA"),
        ("cut download", "download"),
        ("missing file", "download"),
        ("broken program", "run"),
    ],
)
def test_a_bad_release_leaves_the_program_in_place(site, form, fault, message):
    command = site.place(form, CURRENT)
    site.spoil(form, fault)
    result = site.run(*command, "--update")
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr, result
    assert site.holds_only(form, CURRENT)


@pytest.mark.parametrize("form", UNLIKE_FORMS)
def test_a_read_only_folder_leaves_the_program_in_place(site, form):
    command = site.place(form, CURRENT)
    result = site.run(*without_write_access(site.target.parent), *command, "--update")
    assert result.returncode == 1 and str(site.target.parent) in result.stderr, result
    assert "Traceback" not in result.stderr and site.holds_only(form, CURRENT)


@pytest.mark.parametrize("form", UNLIKE_FORMS)
@pytest.mark.parametrize("published", [CURRENT, "9.0.0", FUTURE])
def test_a_release_that_is_not_newer_is_not_fetched(site, form, published):
    command = site.place(form, FUTURE)
    site.put("VERSION", f"{published}\n".encode())
    result = site.run(*command, "--update")
    assert result.returncode == 0 and FUTURE in result.stdout + result.stderr, result
    assert site.holds_only(form, FUTURE) and form not in site.downloads()


def test_a_version_that_is_no_version_is_an_error(site):
    command = site.place(SCRIPT, CURRENT)
    site.put("VERSION", b"<html>Sign in to this network</html>")
    result = site.run(*command, "--update")
    assert result.returncode == 1 and "Traceback" not in result.stderr, result
    assert site.holds_only(SCRIPT, CURRENT)


def test_the_stamp_is_used_when_nothing_overrides_it(site):
    command = site.place(SCRIPT, CURRENT)
    site.target.write_bytes(site.target.read_bytes().replace(STAMP.encode(), site.releases_url.encode()))
    del site.env["CODEHAMR_RELEASES_URL"]
    result = site.run(*command, "--update")
    assert site.holds_only(SCRIPT, FUTURE), result


def place_unstamped(site):
    command = site.place(SCRIPT, CURRENT)
    site.target.write_bytes((ROOT / SCRIPT).read_bytes())
    return command


def test_an_unstamped_copy_has_no_default_source(site):
    del site.env["CODEHAMR_RELEASES_URL"]
    result = site.run(*place_unstamped(site), "--update")
    assert result.returncode == 1 and "CODEHAMR_RELEASES_URL" in result.stderr, result


def test_a_pip_installation_is_left_to_pip(site):
    packages = site.folder / "site-packages"
    [wheel] = site.release(CURRENT).glob("*.whl")
    site.run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", packages, wheel, check=True)
    site.env["PYTHONPATH"] = str(packages)
    launcher = packages / "bin" / ("codehamr.exe" if WINDOWS else "codehamr")
    before = launcher.read_bytes(), (packages / SCRIPT).read_bytes()
    result = site.run(launcher, "--update")
    assert result.returncode == 1 and "pip" in result.stderr, result
    assert (launcher.read_bytes(), (packages / SCRIPT).read_bytes()) == before


@needs_posix
@pytest.mark.parametrize("form", FORMS)
def test_a_session_tells_of_a_new_release_and_asks_once_a_day(site, form):
    command, cache = site.place(form, CURRENT), site.home / "latest-version"
    with Session(site, command) as session:
        session.until(lambda: FUTURE.encode() in session.shown and b"--update" in session.shown)
    with Session(site, command) as session:
        session.turn()
    assert site.downloads() == ["VERSION"] and site.holds_only(form, CURRENT)
    os.utime(cache, (time.time() - 25 * 3600,) * 2)
    with Session(site, command) as session:
        session.until(lambda: site.downloads() == ["VERSION", "VERSION"])


@needs_posix
@pytest.mark.parametrize("reason", ["switched off", "unstamped"])
def test_other_sessions_never_look(site, reason):
    command = place_unstamped(site) if reason == "unstamped" else site.place(SCRIPT, CURRENT)
    if reason == "switched off":
        site.env["CODEHAMR_NO_UPDATE_CHECK"] = "1"
    with Session(site, command) as session:
        session.turn()
    assert not site.downloads()


def test_a_headless_run_never_looks(site):
    assert site.run(*site.place(SCRIPT, CURRENT), "-p", "Hello.").returncode == 0
    assert not site.downloads()


@needs_posix
def test_a_release_server_that_never_answers_holds_up_neither_a_turn_nor_the_exit(site):
    answer = threading.Event()
    site.put("VERSION", f"{FUTURE}\n".encode(), hold=answer)
    with Session(site, site.place(SCRIPT, CURRENT)) as session:
        session.until(site.downloads)
        session.turn()
    answer.set()
    assert b"--update" not in session.shown


@needs_posix
def test_an_absent_release_server_goes_unmentioned_until_update_is_asked_for(site):
    with ModelServer() as gone:
        site.env["CODEHAMR_RELEASES_URL"] = gone.url
    command = site.place(SCRIPT, CURRENT)
    with Session(site, command) as session:
        session.turn()
    assert gone.url.encode() not in session.shown and b"refused" not in session.shown
    result = site.run(*command, "--update")
    assert result.returncode == 1 and gone.url in result.stderr and "Traceback" not in result.stderr, result


@needs_posix
@pytest.mark.parametrize("form", FORMS)
def test_a_session_outlives_its_program_and_unpacked_files(site, form):
    unpacked = site.folder / "tmp"
    unpacked.mkdir()
    site.env["TMPDIR"] = str(unpacked)
    command = site.place(form, CURRENT)
    with Session(site, command) as session:
        session.until(site.downloads)
        assert site.run(*command, "--update").returncode == 0 and site.holds_only(form, FUTURE)
        site.target.unlink()  # two builds of one source can be too alike to show a late import
        site.run("sh", "-c", 'rm -rf "$TMPDIR"/_MEI*')
        session.turn(write("after.txt", "naïve\n"), bash("cat after.txt"))
    assert "naïve" in outputs(site.requests[-1])[-1]
