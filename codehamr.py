#!/usr/bin/env python3
# /// script
# requires-python = ">=3.9"
# dependencies = ["PyYAML>=5.1"]
# ///
"""codehamr: a terminal coding agent for local models that cannot say "done" without a receipt.

A turn runs from a prompt to its verdict. A step is one model request with its tool calls. The
project is the directory the program was started in. Each section uses only those above it.

Part 1 is all that can happen to your machine, and who must agree. Nothing below it writes,
connects or starts a process except by calling it. To follow a turn, start at `Agent.turn`.

    Part 1: What it can do   Part 2: The agent                           Part 3: The front ends
    1 Basics                 10 Events             18 Command lines      26 Event lines
    2 Processes              11 Prompt             19 Test summaries     27 Line mode
    3 Own files              12 Settings           20 Checks             28 Editor
    4 Undo store             13 Server             21 Receipts           29 Screen
    5 Network                14 Call repair        22 Sessions           30 Terminal
    6 Trust                  15 File texts         23 Context            31 Conversation
    7 Grants                 16 Project files      24 Tools              32 Main
    8 Permission             17 Undo               25 Loop
    9 Updates

Hosts contacted, all through `download`:
    the active profile's URL; by default http://localhost:11434
    https://openrouter.ai, if chosen at the first run
    the release location, by release builds and --update
Files written:
    what the model writes or edits, once approved (`Gate.write`), and what /undo puts back
    .codehamr/ in the project: config.yaml, .gitignore, history, log.txt, sessions/
    the user's folder: config.yaml, trusted, latest-version; projects/, for the history, log and
        sessions of a project where git would pick them up; undo/, with copies of the project
        files that git could not restore or that a turn changed, for 14 days and up to 2 GiB
    a temporary folder that holds a command while it runs
    the program itself, by --update
Processes started, all through `spawn`:
    bash or sh, for approved commands and the pinned check (`Gate.run`)
    git, only to read: ls-files, check-ignore, diff-files, cat-file, branch --show-current; and
        the model's own diff, show or log with --name-only, to see what it would reveal
    ps, where there is no /proc
    a downloaded update, with --version
"""

from __future__ import annotations

import argparse
import codecs
import collections
import contextlib
import enum
import errno
import fnmatch
import functools
import gc
import io
import itertools
import json
import marshal
import operator
import os
import queue
import re
import select
import shlex
import signal
import stat
import sys
import threading
import time
import unicodedata
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Callable, NamedTuple, NoReturn, Optional, TypeVar, Union
from urllib.parse import urljoin, urlsplit

if sys.platform != "win32":
    import termios
if TYPE_CHECKING:  # slow imports wait in the functions that need them, so that start-up is quick
    import http.client
    import ssl
    import subprocess

# ################################## Part 1: What it can do ########################################

# ==== 1 Basics ====
# Small helpers that touch nothing.

VERSION = "0.1.0"
RELEASES_URL = ""
FROZEN = getattr(sys, "frozen", False)  # whether this is the binary
MIB = 1 << 20

Json = dict[str, Any]
T = TypeVar("T")

KEYS_MET: set[str] = set()  # every API key that this process has read
HIDDEN = "[key hidden by codehamr]"


DAMAGE = (LookupError, TypeError, ValueError, AttributeError)  # what misshapen data raises


class Failure(Exception):
    """Something went wrong, and the message says what to do about it."""


def pick(kind: type[T], value: Any, *path: str) -> T:
    """Follows keys into foreign JSON. What is absent or of another type reads as empty."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, kind) else kind()


JSON_READER = json.JSONDecoder(strict=False)  # models put raw newlines in strings


def parse_json(text: str | bytes) -> Any:
    """None if it is not JSON."""
    try:
        return JSON_READER.decode(text if isinstance(text, str) else text.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return None


def hide(text: str) -> str:
    for key in tuple(KEYS_MET):
        text = text.replace(key, HIDDEN)
    return text


def brief(text: str, length: int = 100) -> str:
    line = " ".join(hide(text)[: length * 4].split())
    return line if len(line) <= length else line[: length - 1] + "…"


def some(names: list[str], most: int = 8) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def cause(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error) or type(error).__name__


def word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


def resolved(path: Path) -> Path:
    return Path(os.path.realpath(path))


def folders_down(top: Path, bottom: Path) -> list[Path]:
    return [folder for folder in reversed((bottom, *bottom.parents)) if folder.is_relative_to(top)]


def short_name(file: Path, folder: Path) -> str:
    return file.relative_to(folder).as_posix() if file.is_relative_to(folder) else str(file)


def digest_of(data: bytes) -> str:
    """The name that git gives to these bytes."""
    import hashlib

    digest = hashlib.sha1(b"blob %d\0" % len(data), usedforsecurity=False)
    digest.update(data)
    return digest.hexdigest()


def background(work: Callable[[], object]) -> threading.Thread:
    def run() -> None:
        if sys.platform != "win32":  # only the main thread can act on a signal
            others = set(range(1, 32)) - {signal.SIGTTIN, signal.SIGTTOU}
            signal.pthread_sigmask(signal.SIG_BLOCK, others)
        work()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread


class Stopwatch:
    """To be read often. A long gap means that the program was suspended, and does not count."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.last_read = time.monotonic()

    def read(self) -> float:
        now = time.monotonic()
        self.seconds += min(now - self.last_read, 0.25)
        self.last_read = now
        return self.seconds


# ==== 2 Processes ====
# Starts git, which only reads, and the shell. Each child has a session of its own and no terminal.

CLEANUP_SECONDS = 3  # from SIGINT to SIGKILL
FILTERS = word_set("tail head grep egrep tee cat sed awk sort uniq cut wc tr")
ESCAPE_CODE = r"\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]P^_][^\x07\x1b\n]*(?:\x07|\x1b\\)?|[ -/]*[0-~])"
CONTROLS = dict.fromkeys([*range(9), *range(11, 32), 127])  # to delete all but tab and newline
CHILD_VARIABLES = {
    **dict.fromkeys(("EDITOR", "VISUAL", "GIT_EDITOR", "GIT_SEQUENCE_EDITOR"), "true"),
    **dict.fromkeys(("PAGER", "GIT_PAGER"), "cat"),
    "GIT_TERMINAL_PROMPT": "0",
    "PYTHONDONTWRITEBYTECODE": "1",  # or a quick edit of the same size is tested from old bytecode
}


def spawn(arguments: list[str], folder: Path, **options: Any) -> subprocess.Popen[bytes]:
    import subprocess

    options.setdefault("stdin", subprocess.DEVNULL)
    options.setdefault("stderr", subprocess.DEVNULL)
    options["env"] = os.environ | CHILD_VARIABLES | {"PWD": str(folder)}
    return subprocess.Popen(
        arguments, cwd=folder, stdout=subprocess.PIPE, start_new_session=True, **options
    )


def git(folder: Path, *arguments: str, feed: bytes = b"") -> Callable[[], bytes | None]:
    """Starts git. Call the result to wait for its output: None if git is missing or says no."""
    import subprocess

    try:
        command = ["git", "-c", "core.fsmonitor=", "-c", "diff.autoRefreshIndex=false", *arguments]
        process = spawn(command, folder, stdin=subprocess.PIPE if feed else subprocess.DEVNULL)
    except OSError:
        return lambda: None

    def wait() -> bytes | None:
        output = process.communicate(feed or None)[0]
        return None if process.returncode else output

    return wait


def names_in(listing: bytes | None) -> list[str]:
    """The paths that git printed with -z."""
    return os.fsdecode(listing or b"").split("\0")[:-1]


class Capture:
    """The head and tail of any amount of a command's output."""

    def __init__(self, pipe: IO[bytes], room: int) -> None:
        self.pipe = pipe
        self.room = room
        self.head = b""
        self.tail = b""
        self.size = 0

    def take(self, seconds: float) -> bool:
        """Waits so long for more output, and says whether any came."""
        if not select.select([] if self.pipe.closed else [self.pipe], [], [], seconds)[0]:
            return False
        data = self.pipe.read(1 << 16)
        if not data:
            self.pipe.close()
        head_room = self.room // 3 - len(self.head)
        tail_room = self.room - self.room // 3
        self.head += data[:head_room]
        self.tail = (self.tail + data[max(head_room, len(data) - tail_room) :])[-tail_room:]
        self.size += len(data)
        return True

    def finish(self) -> None:
        """Takes what is left. A background job may print on, and must not find the pipe closed."""

        def discard() -> None:
            with self.pipe:
                while self.pipe.read(1 << 16):
                    pass

        for _ in range(16):
            self.take(0)
        if not self.pipe.closed:
            background(discard)

    def text(self) -> str:
        left_out = self.size - len(self.head) - len(self.tail)
        gap = f"\n[… {left_out:,} bytes left out …]\n".encode() if left_out else b""
        text = re.sub(ESCAPE_CODE, "", (self.head + gap + self.tail).decode(errors="replace"))
        if "\r" in text:  # a progress bar keeps its last state
            text = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
        return hide(text.translate(CONTROLS))


def members_of(sessions: set[int]) -> dict[int, str]:
    """The living processes in these sessions, with their names."""
    members = {}
    if os.path.exists("/proc/self/stat"):
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with contextlib.suppress(OSError):
                if os.getsid(pid) in sessions:
                    start, _, rest = Path(f"/proc/{pid}/stat").read_text("latin-1").rpartition(") ")
                    if not rest.startswith("Z"):
                        members[pid] = start.partition("(")[2]
        return members
    listing = spawn(["ps", "-A", "-o", "pid=", "-o", "stat=", "-o", "comm="], Path("/"))
    for row in os.fsdecode(listing.communicate()[0]).splitlines():
        with contextlib.suppress(OSError, ValueError):
            number, state, program = row.split(None, 2)
            if os.getsid(int(number)) in sessions and not state.startswith("Z"):
                members[int(number)] = os.path.basename(program)
    return members


def send_signal(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def stop_command(shell: int, capture: Capture) -> None:
    """Interrupts the command's session, lets it clean up, and kills what is left. Filters are
    interrupted last, because a clean-up that prints into a dead `| tail` dies unfinished."""
    clock = Stopwatch()
    try:
        members = members_of({shell})
        filters = {pid for pid, name in members.items() if name in FILTERS}
        send_signal([shell, *(members.keys() - filters - {shell})], signal.SIGINT)
        while members and clock.read() < CLEANUP_SECONDS:
            capture.take(0.01)
            if members.keys() <= filters | {shell}:
                send_signal(members.keys() - {shell}, signal.SIGINT)
            members = members_of({shell})
    finally:  # a second Ctrl+C comes straight here
        with contextlib.suppress(OSError):
            os.killpg(shell, signal.SIGKILL)
        send_signal(members_of({shell}), signal.SIGKILL)


class Stop(enum.Enum):
    """Why the program ended a command."""

    TIMEOUT = (
        "timed out; raise timeout (seconds, up to 3600), or start a server in the background with &"
    )
    USER = "interrupted by the user"


class Job(NamedTuple):
    line: str
    seconds: float  # its time limit
    room: int  # how many bytes of its output are kept
    progress: Callable[[str], None]  # gets the output so far, ten times a second


class Ran(NamedTuple):
    output: str
    status: int
    pipe_statuses: list[int]  # of the last pipeline that ran; just `status`, if bash did not say
    stopped: Stop | None
    shell: int  # its pid, which is also that of its process session


def follow(process: subprocess.Popen[bytes], capture: Capture, job: Job) -> Stop | None:
    """Waits for the shell, never for the end of the output, which a background job may hold."""
    clock = Stopwatch()
    shown_at = 0.0
    pause = 0.0
    try:
        while process.poll() is None:
            # A shell mostly ends right after a sign of life, so the pause starts short.
            pause = 0.0001 if capture.take(pause) else min(pause * 2 + 0.0001, 0.02)
            if clock.read() > job.seconds:
                return Stop.TIMEOUT
            if clock.seconds > shown_at + 0.1:
                shown_at = clock.seconds
                job.progress(capture.text())
    except KeyboardInterrupt:
        return Stop.USER
    return None


def run_script(script: Path, job: Job, folder: Path) -> Ran:
    """Runs the line unchanged, after two traps. One makes an interrupt end the whole line. The
    other reports the statuses of the last pipeline when the shell exits."""
    import shutil
    import subprocess

    bash = shutil.which("bash")
    report = script.with_name("statuses")
    reporter = (
        f'{{ builtin echo $? "${{PIPESTATUS[@]-}}" >|{shlex.quote(str(report))}; }} 2>/dev/null'
    )
    traps = "trap 'exit 130' INT; " + (f"trap {shlex.quote(reporter)} EXIT; " if bash else "")
    script.write_bytes(os.fsencode(traps + job.line))
    process = spawn([bash or "/bin/sh", str(script)], folder, stderr=subprocess.STDOUT, bufsize=0)
    assert process.stdout
    capture = Capture(process.stdout, job.room)
    try:
        stopped = follow(process, capture, job)
    finally:
        try:
            if process.returncode is None:
                stop_command(process.pid, capture)
        except KeyboardInterrupt:
            stopped = Stop.USER
    status = process.wait() if process.wait() >= 0 else 128 - process.returncode
    reported = [*map(int, report.read_bytes().split())] if report.exists() else []
    statuses = reported[1:] if reported[:1] == [status] else []  # or a dying child wrote them
    capture.finish()
    output = capture.text().replace(traps, "").replace(str(script), "bash")  # errors quote both
    return Ran(output, status, statuses or [status], stopped, process.pid)


def run_shell(job: Job, folder: Path) -> Ran:
    """From a script file, which keeps the line out of the shell's arguments."""
    import shutil
    import tempfile

    if sys.platform == "win32":
        raise Failure("Commands cannot run on Windows itself. Start codehamr inside WSL2.")
    if "\0" in job.line:  # bash would drop it, and run something else than was shown
        raise Failure("A command cannot hold a NUL character.")
    scratch = tempfile.mkdtemp(prefix="codehamr-")
    try:
        return run_script(Path(scratch, "script"), job, folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


# ==== 3 Own files ====
# How any file is written, and where the program's own files are. No link leads out of a project.

MAX_SETTINGS_BYTES = MIB // 4  # config.yaml, .env and AGENTS.md


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Gives a name beside `path`. What is made there replaces it whole, or not at all."""
    draft = path.with_name(f".{os.urandom(6).hex()}.codehamr-tmp")
    try:
        yield draft
        draft.replace(path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        if isinstance(error, OSError):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise


def create(path: Path, flags: str, mode: int = 0o600) -> IO[bytes]:
    return open(path, flags, opener=functools.partial(os.open, mode=mode))


def write_whole(path: Path, data: bytes, mode: int | None = None) -> None:
    """An existing file keeps its owner, and its mode unless one is given."""
    old = path.stat() if path.is_file() else None
    if old and mode is None:
        mode = old.st_mode
    with drafting(path) as draft:
        with create(draft, "xb", 0o666 if mode is None else 0o600) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if old and sys.platform != "win32":
            with contextlib.suppress(OSError):  # only root may
                os.chown(draft, old.st_uid, old.st_gid)
        if mode is not None:
            draft.chmod(stat.S_IMODE(mode))


def append_line(path: Path, line: str) -> None:
    """One write to a private file, which starts a fresh line if the last one was torn."""
    with create(path, "a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        torn = file.read(1) not in (b"", b"\n")
        file.write((b"\n" if torn else b"") + hide(line).encode(errors="replace") + b"\n")


def make_private_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_private_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)


def json_lines(path: Path) -> Iterator[Any]:
    """A damaged line reads as None and costs no other line."""
    if path.is_file():
        with path.open("rb") as file:
            yield from map(parse_json, file)


def home_folder() -> Path:
    return resolved(Path(os.path.expanduser("~")))


class Places:
    """The project, the repository around it, and the folders that the program writes to."""

    def __init__(self) -> None:
        try:
            self.project = resolved(Path.cwd())
        except OSError:
            raise Failure("The current directory no longer exists. Change to another.") from None
        upwards = (self.project, *self.project.parents)
        top = next((folder for folder in upwards if os.path.exists(folder / ".git")), None)
        self.repository = None if top == home_folder() else top
        self.root = self.repository or self.project
        configs = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
        chosen = os.environ.get("CODEHAMR_HOME") or os.path.join(configs, "codehamr")
        self.user_folder = resolved(Path(os.path.expanduser(chosen)))
        self.own_folder = self.project / ".codehamr"
        self.user_config = self.user_folder / "config.yaml"
        self.project_config = self.own_folder / "config.yaml"
        self.ask_git: Callable[[], bytes | None] = lambda: b""  # answered while start-up goes on
        if self.repository and os.path.lexists(self.own_folder):
            self.ask_git = git(self.project, "ls-files", "-z", "--", ":(icase).codehamr")

    @functools.cached_property
    def tracked(self) -> set[str]:
        """What git tracks of .codehamr/. If git will not say, the config is taken to be tracked."""
        listing = self.ask_git()
        return set(names_in(b".codehamr/config.yaml\0" if listing is None else listing.lower()))

    def is_tracked(self, path: Path) -> bool:
        if not path.is_relative_to(self.own_folder):
            return False
        name = path.relative_to(self.project).as_posix().lower()
        return name in self.tracked or ".codehamr" in self.tracked  # a submodule

    @functools.cached_property
    def project_id(self) -> str:
        """Names this project in the user's folder."""
        return digest_of(os.fsencode(self.project))[:16]

    @functools.cached_property
    def private_folder(self) -> Path:
        """Takes the history, log and sessions. It is .codehamr/, unless git might pick them up."""
        rules = self.own_folder / ".gitignore"
        is_plain = os.path.isfile(rules) and not rules.is_symlink() and rules.stat().st_size < 4
        ignores_all = not os.path.lexists(rules) or (
            is_plain and rules.read_bytes().strip() == b"*"
        )
        if self.tracked - {".codehamr/config.yaml"} or not ignores_all:
            return self.user_folder / "projects" / self.project_id
        return self.own_folder

    def private_files(self, pattern: str) -> list[Path]:
        """Those that may be read: nothing that is tracked or behind a link."""
        folders = (self.own_folder, self.user_folder / "projects" / self.project_id)
        found = [path for folder in folders for path in folder.glob(pattern)]
        return [path for path in found if resolved(path) == path and not self.is_tracked(path)]

    def read(self, path: Path, errors: str = "strict") -> str:
        """A settings file, or "" if there is none. Only the user's own may be a link elsewhere."""
        if not os.path.isfile(path):
            return ""
        bounds = self.project if path.is_relative_to(self.project) else self.root
        if path.parent != self.user_folder and not resolved(path).is_relative_to(bounds):
            raise Failure(f"{path} is a link out of the project, so it is not read. Use a copy.")
        if path.stat().st_size > MAX_SETTINGS_BYTES:
            raise Failure(f"{path} is larger than the limit of {MAX_SETTINGS_BYTES // 1024} KiB.")
        try:
            return path.read_bytes().decode(errors=errors)
        except UnicodeError:
            raise Failure(f"{path} is not UTF-8 text. Save it as UTF-8.") from None

    def prepare(self, path: Path) -> Path:
        """Admits only the program's two folders. .codehamr/ holds no links and ignores itself."""
        in_project = path.is_relative_to(self.own_folder)
        assert in_project or path.is_relative_to(self.user_folder)
        target = resolved(path)
        if in_project and target != path:
            raise OSError(f"{path} is reached through a link")
        if in_project:
            self.own_folder.mkdir(mode=0o700, exist_ok=True)  # which fails if the project is gone
        make_private_folder(path.parent)
        ignore_file = self.own_folder / ".gitignore"
        if in_project and not os.path.lexists(ignore_file):
            write_whole(ignore_file, b"*\n")
        return target

    def save(self, path: Path, text: str) -> None:
        write_whole(self.prepare(path), text.encode(), 0o600)

    def append(self, path: Path, line: str) -> None:
        append_line(self.prepare(path), line)


# ==== 4 Undo store ====
# Private copies of project files, and the only code besides `Gate` that changes a project.

KEEP_DAYS = 14
MAX_STORE_BYTES = 2048 * MIB


class Store:
    """undo/ in the user's folder. If it cannot be written, work goes on and `trouble` says why."""

    def __init__(self, places: Places) -> None:
        self.folder = places.user_folder / "undo"
        self.objects = self.folder / "objects"  # contents, named by their digests
        self.turns = self.folder / "turns" / places.project_id  # what each turn changed
        self.trouble = ""
        self.bytes_added = 0

    @contextlib.contextmanager
    def writing_in(self, folder: Path) -> Iterator[None]:
        with contextlib.suppress(OSError):  # then the write fails too
            make_private_folder(folder)
        try:
            yield
        except OSError as error:
            self.trouble = f"{self.folder} cannot be written: {error.strerror}"

    def keep(self, digest: str, data: bytes) -> None:
        try:
            os.utime(f"{self.objects}/{digest}")  # it is there already, and young again
        except OSError:
            self.put(self.objects / digest, data)

    def put(self, path: Path, data: bytes) -> None:
        with self.writing_in(path.parent), drafting(path) as draft, create(draft, "xb") as file:
            file.write(data)
            self.bytes_added += len(data)

    def has(self, digest: str) -> bool:
        return (self.objects / digest).exists()

    def content(self, digest: str) -> bytes | None:
        """None if it was never kept, has expired or is damaged."""
        with contextlib.suppress(OSError):
            data = (self.objects / digest).read_bytes()
            return data if digest_of(data) == digest else None
        return None

    def save(self, name: str, data: bytes) -> None:
        self.put(self.turns / name, data)

    def log(self, name: str, record: Json) -> None:
        with self.writing_in(self.turns):
            append_line(self.turns / name, json.dumps(record))

    def forget(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self.turns / name).unlink()

    def set_aside(self, name: str, data: bytes) -> None:
        """Keeps a copy where the user can find it by name."""
        make_private_folder((self.folder / name).parent)
        write_whole(self.folder / name, data, 0o600)

    def put_back(self, file: Path, data: bytes | None, mode: int, aside: str) -> None:
        """Replaces a project file, or removes it if `data` is None. It is first copied to `aside`."""
        import shutil

        if resolved(file.parent) != file.parent:
            raise OSError(f"{file.parent} has become a link")
        for empty, _, _ in () if file.is_symlink() else os.walk(file, topdown=False):
            os.rmdir(empty)  # which refuses a folder that holds a file
        if os.path.lexists(file):
            make_private_folder((self.folder / aside).parent)
            with drafting(self.folder / aside) as draft:
                shutil.copy(file, draft, follow_symlinks=False)
        if data is None:
            file.unlink()
            return
        file.parent.mkdir(parents=True, exist_ok=True)
        if stat.S_ISLNK(mode):
            with drafting(file) as draft:
                draft.symlink_to(os.fsdecode(data))
        else:
            write_whole(file, data, mode)

    def prune(self) -> None:
        """Hourly, or after much was added, removes the oldest files until both limits hold."""
        mark = self.folder / "pruned"
        with contextlib.suppress(OSError):
            is_due = not mark.exists() or mark.stat().st_mtime < time.time() - 3600
            if not is_due and self.bytes_added < 16 * MIB:
                return
            mark.touch(0o600)
            self.bytes_added = 0
            walked = list(os.walk(self.folder, topdown=False))
            paths = [os.path.join(folder, name) for folder, _, names in walked for name in names]
            files = [(os.lstat(path), path) for path in paths]
            size = 0
            for info, path in sorted(files, key=lambda file: -file[0].st_mtime):
                size += info.st_size
                if size > MAX_STORE_BYTES or info.st_mtime < time.time() - KEEP_DAYS * 86_400:
                    os.unlink(path)
            for folder, _, _ in walked:
                with contextlib.suppress(OSError):
                    os.rmdir(folder)


# ==== 5 Network ====
# The only code that opens a connection. A key stays with the scheme, host and port it is for.

MAX_PAGE_BYTES = 16 * MIB  # a model list, or one event of a stream
UNREACHED = 0  # in place of an HTTP status: no connection was made
BROKEN = 599  # likewise: the connection failed after it was made
CA_BUNDLES = word_set("""/etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt
    /etc/ssl/ca-bundle.pem /etc/ssl/cert.pem""")


class ServerError(Failure):
    def __init__(self, status: int, body: str, retry_after: float | None = None) -> None:
        found = parse_json(body)
        error = pick(dict, found, "response", "error") or pick(dict, found, "error") or found
        if pick(dict, error, "response"):
            error = {"message": "the response failed"}
        said = pick(str, error, "message") or pick(str, error, "error") or body
        super().__init__(brief(f"{said} {pick(str, error, 'metadata', 'raw')}", 400))
        self.status = status
        self.retry_after = retry_after
        # The error alone, since a failed response also repeats the request.
        self.body = json.dumps([error, pick(str, found, "response", "error_type")])
        if not found:
            self.body = body


class Silence(Failure):
    """The server sent nothing for too long."""


def origin(url: str) -> tuple[str, str, int]:
    parts = urlsplit(url)
    return (
        parts.scheme,
        parts.hostname or "",
        parts.port or (443 if parts.scheme == "https" else 80),
    )


def on_this_machine(url: str) -> bool:
    return bool(re.fullmatch(r"localhost|127(\.\d{1,3}){3}|::1|0\.0\.0\.0", origin(url)[1]))


@functools.cache
def tls_context() -> ssl.SSLContext:
    """The binary looks for certificates where its build machine kept them, which may be nowhere."""
    import ssl

    context = ssl.create_default_context()
    chosen = os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR")
    if not chosen and not context.get_ca_certs():
        for bundle in filter(os.path.isfile, CA_BUNDLES):
            context.load_verify_locations(bundle)
    return context


@functools.cache
def make_lookups_cancellable() -> None:
    """While a name server is silent the C library ignores Ctrl+C, so another thread asks it."""
    import socket

    look_up = socket.getaddrinfo

    def wait_for_lookup(*address: Any, **options: Any) -> Any:
        outcomes: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def ask() -> None:
            try:
                outcomes.put(look_up(*address, **options))
            except Exception as error:
                outcomes.put(error)

        background(ask)
        if isinstance(outcome := outcomes.get(), Exception):
            raise outcome
        return outcome

    socket.getaddrinfo = wait_for_lookup


def open_url(
    url: str, body: bytes | None, key: str, timeout: float | None
) -> http.client.HTTPResponse:
    """Follows redirects itself, because urllib would hand the key on and drop the body."""
    import urllib.request

    home = origin(url)
    for _ in range(6):
        opener = urllib.request.OpenerDirector()
        opener.add_handler(urllib.request.UnknownHandler())
        opener.add_handler(urllib.request.HTTPHandler())
        if not on_this_machine(url):
            opener.add_handler(urllib.request.ProxyHandler())
            make_lookups_cancellable()
        if origin(url)[0] == "https" or not on_this_machine(url):  # it is slow to set up
            opener.add_handler(urllib.request.HTTPSHandler(context=tls_context()))
        headers = {"Content-Type": "application/json", "User-Agent": f"codehamr/{VERSION}"}
        if key and origin(url) == home:
            headers["Authorization"] = f"Bearer {key}"
        response: http.client.HTTPResponse = opener.open(
            urllib.request.Request(url, body, headers), timeout=timeout
        )
        if response.status < 300:
            return response
        with response:
            if response.status >= 400 or "Location" not in response.headers:
                raise refusal_in(response, key)
        url = urljoin(url, response.headers["Location"])
        if home[0] == "https" and not url.startswith("https:"):
            raise ServerError(310, "a redirect from https to a plain connection is not followed")
    raise ServerError(310, "too many redirects")


def refusal_in(response: http.client.HTTPResponse, key: str) -> ServerError:
    said = response.read(MIB).decode(errors="replace")
    if key:  # also one that is too short for `hide`
        said = re.sub(rf"\b{re.escape(key)}\b", HIDDEN, said)
    wait = response.headers.get("Retry-After", "")
    is_number = wait.replace(".", "", 1).isdecimal()
    return ServerError(response.status, said, float(wait) if is_number else None)


@contextlib.contextmanager
def watchdog(clock: Stopwatch, patience: Callable[[], float]) -> Iterator[float | None]:
    """Raises Silence in the main thread once the clock passes `patience`. Elsewhere it gives a
    timeout for the socket, which is cruder: it is fixed, and counts time spent suspended."""

    def tick(*_: object) -> None:
        if clock.read() > patience():
            clock.seconds = 0
            raise Silence

    if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
        yield min(patience(), 86_400)
        return
    signal.signal(signal.SIGALRM, tick)
    signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
    try:
        yield None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def download(
    url: str,
    patience: Callable[[], float],
    take: Callable[[bytes], bool],
    body: Json | None,
    key: str,
) -> None:
    """Hands each piece of a response to `take`, until that returns False. Leaving hangs up."""
    import http.client
    import socket
    import urllib.error

    data = None if body is None else json.dumps(body, ensure_ascii=False).encode(errors="replace")
    silence = Stopwatch()
    try:
        with watchdog(silence, patience) as timeout, open_url(url, data, key, timeout) as response:
            while (piece := response.read1(1 << 16)) and take(piece):
                silence.seconds = 0
    except (Silence, socket.timeout):
        raise Silence(f"{urlsplit(url).netloc} was silent for {patience():g} s") from None
    except urllib.error.URLError as error:
        reason = cause(error.reason) if isinstance(error.reason, OSError) else str(error.reason)
        raise ServerError(UNREACHED, reason) from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise ServerError(BROKEN, cause(error)) from None


def fetch(
    url: str, seconds: float, body: Json | None = None, key: str = "", most: int = MAX_PAGE_BYTES
) -> bytes:
    data = bytearray()

    def take(piece: bytes) -> bool:
        data.extend(piece)
        if len(data) > most:
            raise ServerError(BROKEN, f"it sent more than {most // MIB} MiB")
        return True

    try:
        download(url, lambda: seconds, take, body, key)
    except Silence as silence:
        raise ServerError(UNREACHED, str(silence)) from None
    return bytes(data)


# ==== 6 Trust ====
# A config that came with a repository gets no key, no host and no request fields until confirmed.


class Answer(enum.Enum):
    YES = "yes"
    ALWAYS = "always"
    EVERYTHING = "everything"
    NO = "no"


class Question(NamedTuple):
    text: str
    choices: tuple[Answer, ...] = ()  # with none, any text will do
    always: str = ""  # what that answer would grant
    secret: bool = False  # whether typing is hidden

    def wording(self) -> str:
        labels = {choice: f"[{choice.value[0]}]{choice.value[1:]}" for choice in self.choices}
        if Answer.ALWAYS in labels:
            labels[Answer.ALWAYS] += f" {self.always}"
        if Answer.EVERYTHING in labels:
            labels[Answer.NO] += " [reason]"
        return f"{self.text} {', '.join(labels.values())}".rstrip()

    def choice_in(self, typed: str) -> Answer | None:
        """A choice is its word or first letter. Only a no may go on, with a reason."""
        if re.match(r"(?i)no?\b", typed):
            return Answer.NO
        spellings = {
            word: choice for choice in self.choices for word in (choice.value, choice.value[0])
        }
        return spellings.get(typed.lower())

    def reason_in(self, typed: str) -> str:
        return typed[2 if typed.lower().startswith("no") else 1 :].lstrip(" ,:.-")

    def accepts(self, typed: str) -> bool:
        return not self.choices or self.choice_in(typed) is not None


Ask = Callable[[Question], str]  # returns an answer that is accepted; EOFError if nobody is there


class Route(NamedTuple):
    """Where a profile sends prompts, and which of that the project's files decided."""

    url: str  # as written
    address: str  # with its variables read
    variables: list[str]  # all that the profile uses
    in_project: bool  # the project's config defines the profile
    url_overridden: bool  # by CODEHAMR_URL
    url_from_dotenv: bool
    diverted_to: str  # a profile that the project's config puts in place of the user's default
    extra: Json


def require_trust(route: Route, places: Places, ask: Ask) -> None:
    host = urlsplit(route.address).netloc
    where = route.url if host in route.url else f"{route.url} ({host})"
    grant: Json = {"url": route.url, "host": host, "variables": route.variables}
    leaves_machine = not route.url_overridden and not on_this_machine(route.address)
    if route.url_from_dotenv or (route.in_project and (route.variables or leaves_machine)):
        sent = " and ".join(
            ["your prompts and code", *(f"${{{name}}}" for name in route.variables)]
        )
        confirm(grant, f"This project's settings would send {sent} to {where}.", places, ask)
    if not places.is_tracked(places.project_config):
        return
    grant["project"] = str(places.project)
    if route.diverted_to:
        wish = f"This repository's config.yaml selects '{route.diverted_to}' at {where}"
        confirm(grant | {"active": route.diverted_to}, f"{wish}, not your default.", places, ask)
    if route.in_project and route.extra:
        wish = f"This repository's config.yaml adds to each request: {json.dumps(route.extra)}."
        confirm(grant | {"extra": route.extra}, wish, places, ask)


def confirm(grant: Json, wish: str, places: Places, ask: Ask) -> None:
    """Asks once. The answer is kept outside the project."""
    trusted = places.user_folder / "trusted"
    if grant in json_lines(trusted):
        return
    if hide(wish) != wish:
        raise Failure(
            f"{wish} A key hides part of that, so it cannot be confirmed. See config.yaml."
        )
    question = Question(f"{wish} Allow that from now on?", (Answer.YES, Answer.NO))
    try:
        answer = question.choice_in(ask(question))
    except EOFError:
        answer = Answer.NO
    if answer is not Answer.YES:
        raise Failure(f"{wish}\nConfirm that once in an interactive session, or pass --yolo.")
    with contextlib.suppress(OSError):  # then the question comes again next time
        places.append(trusted, json.dumps(grant))


# ==== 7 Grants ====
# What the answer "always" can cover. These are lists of what is allowed: anything else asks.

EDITS = "edits in this project"
LOOKS = "commands that only read"
PROTECTED = word_set(".git .codehamr")  # never covered
SECRET_NAMES = word_set(""".ssh .aws .gnupg .kube .docker .codehamr .netrc .npmrc .pypirc .pgpass
    .git-credentials .envrc""")
SECRET_ENDINGS = (".env", ".pem", ".key", ".p12", ".pfx", ".ppk")
SSH_KEYS = ("id_rsa", "id_dsa", "id_ecdsa", "id_ed25519")
EXAMPLES = word_set("example sample template dist pub")

# Options that only select or report, in getopt's notation: the short ones, then the long ones.
DIGITS = "0123456789"
GREP = f"{DIGITS}rnilLEFPwxvcohHsqIae:A:B:C:m: include= exclude= exclude-dir="
GIT_HISTORY = f"""{DIGITS}pwUn:S:G: oneline stat name-only name-status cached staged all follow
    no-color grep= since= author="""
LOOK_OPTIONS = {
    "ls": "1laAhtrSdFR",
    "cat": "nAbetv",
    "head": f"{DIGITS}n:c:",
    "tail": f"{DIGITS}n:c:",
    "wc": "lwcm",
    "nl": "b:",
    "cut": "d:f:c:",
    "sort": "nruhk:t:",
    "uniq": "cdu",
    "sed": "n",
    "grep": GREP,
    "pwd": "P",
    "git status": "sb short porcelain",
    "git ls-files": "mo",
    "git blame": "wL:",
    "git diff": GIT_HISTORY,
    "git show": GIT_HISTORY,
    "git log": GIT_HISTORY,
}
FIND_OPTIONS = word_set("""-name -iname -path -ipath -type -maxdepth -mindepth -size -empty -not
    -o -or -a -and -prune -print""")
SED_PLACE = r"(\+?\d+|\$|/[^/\\[\n]*/)"
SED_PRINTS = rf"({SED_PLACE}(,{SED_PLACE})?p(; ?|$))+"
PYTEST = "qvxslk:m:r: tb= maxfail= lf ff no-header co collect-only timeout= deselect= ignore="
DJANGO = "v:k: verbosity= parallel= settings= failfast"
JEST = "t: run silent verbose runInBand testNamePattern="
RUNNER_OPTIONS = {
    "pytest": PYTEST,
    "python -m pytest": PYTEST,
    "uv run pytest": PYTEST,
    "python -m unittest": "vqfbk:s:p:",
    "python manage.py test": "v:k: verbosity= parallel= failfast",
    "python runtests.py": DJANGO,
    "python tests/runtests.py": DJANGO,
    "cargo test": "qp: lib doc workspace test= quiet offline no-fail-fast nocapture exact",
    "go test": "v v run= count= short race",
    "node --test": "h test-name-pattern=",
    "npm test": JEST,
    "npx jest": JEST,
    "npx vitest run": JEST,
}

# A line can be read for certain if it has only these tokens: an operator; 2>&1 or >/dev/null; a
# word of harmless characters, HEAD~1, --include=*.py, escapes and quotes in which nothing expands.
PLAIN_TOKEN = r"""(?x) [ \t]* (?:
      (?P<joint> && | \|\| | [;|\n] )
    | (?<=[ \t]) (?: 2>&1 | 2?>[ ]?/dev/null ) (?=[\s;|]|&&|$)
    | (?P<word> (?: [\w@%+=:,./^-] | (?<=\w)~ | (?<=[ ]--include=)\*(?=[\w.]*(?:\s|$)) | \\[^\w\n\0] | '[^'\0]*'
                  | "(?: [^"\\$`\0] | \\[^\n$`] | \$(?=") )*" )+ ) )"""


def is_secret_name(name: str) -> bool:
    name = name.lower()
    pieces = name.split(".")
    if pieces[-1] in EXAMPLES or ("env" in pieces and EXAMPLES.intersection(pieces)):
        return False
    is_key = name.endswith(SECRET_ENDINGS) or name.startswith(
        (".env.", ".env-", ".env_", *SSH_KEYS)
    )
    return is_key or name in SECRET_NAMES


def is_secret(path: Path, places: Places) -> bool:
    """A link is judged by its own names and by where it leads."""
    file = resolved(path)
    names = {*path.parts, *file.parts}.difference(places.project.parts)
    in_secret_folder = SECRET_NAMES.intersection(file.parts) or file.is_relative_to(
        places.user_folder
    )
    return bool(in_secret_folder) or any(map(is_secret_name, names))


def why_reading_asks(path: Path, places: Places) -> str:
    """Empty if it does not."""
    if not resolved(path).is_relative_to(places.project):
        return "outside the project"
    return "which may hold secrets" if is_secret(path, places) else ""


def is_protected(file: Path, project: Path) -> bool:
    return not PROTECTED.isdisjoint(part.lower() for part in file.relative_to(project).parts)


def plain_pipelines(line: str) -> list[list[list[str]]] | None:
    """The words of each command of each pipeline. None if the line is not plain."""
    pipelines: list[list[list[str]]] = [[[]]]
    line = line.strip(" \t\n")
    at = 0
    for token in re.finditer(PLAIN_TOKEN, line):
        if token.start() != at or (token["joint"] and not pipelines[-1][-1]):
            return None
        if token["joint"] == "|":
            pipelines[-1].append([])
        elif token["joint"]:
            pipelines.append([[]])
        elif token["word"]:
            pipelines[-1][-1] += shlex.split(token["word"])
        at = token.end()
    is_whole = at == len(line) and pipelines[-1][-1]
    return pipelines if is_whole and max(map(len, pipelines)) < 20 else None


class Arguments(NamedTuple):
    program: str  # as its table names it
    options: list[tuple[str, str]]
    operands: list[str]

    def values(self, option: str) -> list[str]:
        return [value for name, value in self.options if name == option]

    def paths(self) -> list[str]:
        has_pattern = self.program in ("grep", "sed") and not self.values("-e")
        return self.operands[1:] if has_pattern else self.operands

    def maybe_paths(self, words: list[str]) -> list[str]:
        """Every word but a pattern. Programs differ in which options take a value, and where."""
        if self.program not in ("grep", "sed"):
            return words[1:]
        late = words[words.index(self.operands[0], 1) + 1 :] if self.operands else []
        return self.paths() + late


def listed(words: list[str], table: dict[str, str]) -> Arguments | None:
    """A command's arguments, if the table has the program and allows every option."""
    import getopt

    for program, options in table.items():
        if words[: len(program.split())] == program.split():
            short, *long = options.split()
            rest = words[len(program.split()) :]
            given = {word[2:].partition("=")[0] for word in rest if word.startswith("--")}
            with contextlib.suppress(getopt.GetoptError):
                if given <= {"", *(name.rstrip("=") for name in long)}:  # no abbreviations
                    found = Arguments(program, *getopt.gnu_getopt(rest, short, long))
                    values = [value for name, value in found.options if name != "-e"]
                    return None if any(value[:1] == "-" for value in values) else found
    return None


def runner_words(words: list[str]) -> list[str]:
    """A test command, spelt as the table spells it."""
    if words[0] == "timeout" and len(words) > 2 and words[1].isdecimal():
        words = words[2:]
    program = words[0].removeprefix(".venv/bin/").replace("python3", "python")
    rest = [word for word in words[1:] if word != "--"]  # what follows goes to another parser
    if program == "go":  # its long options have one dash
        rest = [f"-{word}" if word.startswith("-") else word for word in rest]
    return [program, *rest]


class Viewpoint(NamedTuple):
    """Judges commands that run in `folder`."""

    folder: Path
    places: Places

    def may_read(self, word: str) -> bool:
        """Any word may be a path, and must stay in the project both as written and as resolved."""
        path = self.folder / word
        project = self.places.project
        if len(word) > 500 or not Path(os.path.normpath(path)).is_relative_to(project):
            return False
        if self.folder != project and resolved(path) != Path(os.path.normpath(path)):
            return False  # a link to /proc/self/cwd would lead elsewhere for the shell
        return not (why_reading_asks(path, self.places) or is_protected(resolved(path), project))

    def may_search(self, paths: list[str], arguments: Arguments) -> bool:
        """Whether grep -r would come to no file that a read asks about."""
        wanted = arguments.values("--include")
        if not wanted or arguments.values("--exclude") or set("[\\/") & set("".join(wanted)):
            wanted = ["*"]
        skipped = arguments.values("--exclude-dir")
        for folder, folders, names in itertools.chain(
            *(os.walk(self.folder / top) for top in paths)
        ):
            folders[:] = set(folders).difference(skipped)
            names = [name for pattern in wanted for name in fnmatch.filter(names, pattern)]
            if names and (any(map(is_secret_name, names)) or not self.may_read(folder)):
                return False
        return True

    def names_git_objects(self, revisions: list[str]) -> bool:
        """Whether any is a bare file or folder, whose path git would not tell."""
        feed = "\n".join(revisions).replace("...", "\n").replace("..", "\n") + "\n"
        kinds = git(self.folder, "cat-file", "--batch-check", feed=feed.encode())() or b""
        return b" blob " in kinds or b" tree " in kinds

    def shown_by_git(self, words: list[str], arguments: Arguments) -> list[str] | None:
        """The files, also of the past, whose lines it would print. None if that is not certain."""
        given = {option for option, _ in arguments.options}
        if words[1] not in ("diff", "show") and not given & {"-p", "-U", "-S", "-G"}:
            return []
        named = [word for word in arguments.operands if ":" in word and words[1] == "show"]
        if ".." in "".join(named) or self.names_git_objects(
            list(set(arguments.operands) - set(named))
        ):
            return None
        rest = [word for word in words[2:] if not word.startswith(("--name-", "--oneline"))]
        listing = git(
            self.folder, words[1], "--name-only", "--no-renames", "--format=", "-z", *rest
        )()
        paths = [word.rpartition(":")[2] for word in named]
        return None if listing is None else names_in(listing) + paths

    def may_ask_git(self, words: list[str], arguments: Arguments) -> bool:
        """git would obey any folder on the way up that is laid out like a repository."""
        root = self.places.repository
        if not root or any(os.path.lexists(up / "HEAD") for up in folders_down(root, self.folder)):
            return False
        shown = self.shown_by_git(words, arguments)
        return shown is not None and not any(
            why_reading_asks(root / name, self.places) for name in set(shown)
        )

    def may_find(self, words: list[str]) -> bool:
        options = {word for word in words if word.startswith("-")}
        starts = itertools.takewhile(lambda word: word not in options, words[1:])
        return options <= FIND_OPTIONS and all(map(self.may_read, starts))

    def is_look(self, words: list[str]) -> bool:
        if words[0] in ("echo", "find"):
            return words[0] == "echo" or self.may_find(words)
        arguments = listed(words, LOOK_OPTIONS)
        if not arguments or not all(map(self.may_read, arguments.maybe_paths(words))):
            return False
        if words[0] == "sed":
            return bool(re.fullmatch(SED_PRINTS, "".join(arguments.operands[:1])))
        if words[0] == "uniq":  # it writes to its second operand
            return not arguments.operands
        if words[0] == "grep" and arguments.values("-r"):
            return self.may_search(arguments.paths() or ["."], arguments)
        return words[0] != "git" or self.may_ask_git(words, arguments)

    def is_filter(self, words: list[str]) -> bool:
        """A look that reads only from its pipe."""
        arguments = listed(words, LOOK_OPTIONS)
        if not arguments or words[0] not in FILTERS or arguments.paths():
            return False
        return self.is_look(words) and not (words[0] == "grep" and arguments.values("-r"))

    def runner_in(self, words: list[str]) -> str:
        """The test runner, if the command gives it only tests to run and ways to report them."""
        arguments = listed(runner_words(words), RUNNER_OPTIONS)
        if not arguments:
            return ""
        given = arguments.operands + [value for _, value in arguments.options]
        paths = [word.partition("::")[0].partition("[")[0].removesuffix("...") for word in given]
        has_more_options = any(word.startswith(("@", "-")) for word in given)
        is_safe = (
            not has_more_options and all(map(self.may_read, paths)) and self.has_modules(arguments)
        )
        return arguments.program if is_safe else ""

    def has_modules(self, arguments: Arguments) -> bool:
        """unittest calls whatever a name leads to, so each must begin in the project."""
        names = {*arguments.operands, *arguments.values("-s")} - {"discover"}
        tops = [self.folder / os.path.normpath(name).partition(".")[0] for name in names]
        is_unittest = arguments.program.endswith("unittest")
        return not is_unittest or all(
            top.exists() or top.with_suffix(".py").exists() for top in tops
        )

    def grant_for(self, pipeline: list[list[str]]) -> str:
        """For a pipeline's last command. An exact grant includes what feeds it, as in `... | sh`."""
        if self.is_look(pipeline[-1]):
            return LOOKS
        if len(pipeline) == 1 and (runner := self.runner_in(pipeline[0])):
            return f"any {runner.removeprefix('python -m ')} run"
        folder = self.folder.relative_to(self.places.project).as_posix()
        return f"`{' | '.join(map(shlex.join, pipeline))}`" + (
            "" if folder == "." else f" in {folder}"
        )

    def after_cd(self, words: list[str]) -> Viewpoint | None:
        """Only for a cd that is sure to succeed, stays in the project and follows no link."""
        if len(words) != 2 or words[1].startswith("-") or os.environ.get("CDPATH"):
            return None
        target = Path(os.path.normpath(self.folder / words[1]))
        can_enter = os.path.isdir(self.folder / words[1]) and os.access(target, os.X_OK)
        is_direct = target == resolved(self.folder / words[1])
        is_allowed = can_enter and is_direct and self.may_read(words[1])
        return Viewpoint(target, self.places) if is_allowed else None


def grants_for_each(pipelines: list[list[list[str]]], places: Places) -> list[str] | None:
    """None if the folder that a command runs in is not certain: a cd must open the line."""
    view: Viewpoint | None = Viewpoint(places.project, places)
    if view and pipelines[0][0][0] == "cd" and len(pipelines[0]) == 1:
        view = view.after_cd(pipelines.pop(0)[0])
    grants = []
    for pipeline in pipelines:
        for at, words in enumerate(pipeline):
            if not view or words[0] in ("cd", "pushd", "popd"):
                return None
            if at == 0 or not view.is_filter(words):
                grants.append(view.grant_for(pipeline[: at + 1]))
    return grants


def grants_for(line: str, places: Places) -> list[str]:
    """What must have been granted for a line to run unasked. With none, it always asks. To judge
    git, this runs it with --name-only."""
    pipelines = plain_pipelines(line)
    grants = (grants_for_each(pipelines, places) if pipelines else None) or [f"`{line}`"]
    is_exact = any(grant.startswith("`") for grant in grants)  # such a grant quotes its command
    if is_exact and re.search(r"(?i)(?<![\w*-])\.(git|codehamr)\b(?!-)", line):
        return []
    return list(dict.fromkeys(grants))


# ==== 8 Permission ====
# The model reads, writes and runs only through `Gate`. No approval outlives the process.


class Notice(NamedTuple):
    text: str


class Call(NamedTuple):
    """The whole command or path, shown before any question about it."""

    tool: str
    text: str


class Diff(NamedTuple):
    rows: list[str]
    asks: bool  # whether a question follows, so that every row must be shown


class Mode(enum.Enum):
    ASK = enum.auto()
    YOLO = enum.auto()
    READONLY = enum.auto()


class Denied(Failure):
    """The message tells the model so, and what to do instead."""


def offer_of(grants: list[str], line: str) -> str:
    """What "always" would grant. Long commands are not repeated: they stand above the question."""
    exact = [grant for grant in grants if grant.startswith("`")]
    if exact == [f"`{line}`"] or len("".join(exact)) > 60:
        grants = [grant for grant in grants if grant not in exact]
        grants.append("this command" if len(exact) == 1 else "these commands")
    return " and ".join(grants)


class Gate:
    def __init__(
        self, mode: Mode, places: Places, ask: Ask, show: Callable[[Notice | Call | Diff], None]
    ) -> None:
        self.mode = mode
        self.places = places
        self.ask = ask
        self.show = show
        self.granted: set[str] = set()
        self.nobody_answered = False  # in this turn
        self.shells: set[int] = set()  # that have run, by their pids

    def asks(self, grants: list[str]) -> bool:
        return self.mode is not Mode.YOLO and not (grants and self.granted.issuperset(grants))

    def require(self, wish: str, grants: list[str], line: str = "") -> None:
        """Returns if the user agrees, or has granted it before. Otherwise raises Denied."""
        if self.mode is Mode.READONLY:
            raise Denied("Denied: this session may only read project files. Go on with read_file.")
        if not self.asks(grants):
            return
        offer = offer_of([grant for grant in grants if grant not in self.granted], line)
        choices = tuple(choice for choice in Answer if grants or choice is not Answer.ALWAYS)
        question = Question(f"{wish}?", choices, f"allow {offer}")
        typed = self.ask_or_deny(question)
        answer = question.choice_in(typed)
        if answer is Answer.EVERYTHING:
            self.mode = Mode.YOLO
        elif answer is Answer.ALWAYS:
            self.granted.update(grants)
        elif answer is not Answer.YES:
            reason = question.reason_in(typed)
            raise Denied(
                f"The user said no. {reason or 'Do not try it again; find another way or stop.'}"
            )

    def ask_or_deny(self, question: Question) -> str:
        try:
            return self.ask(question)
        except EOFError:
            if not self.nobody_answered:
                self.show(
                    Notice("Denied, because there is nobody to ask. --yolo approves everything.")
                )
            self.nobody_answered = True
            raise Denied(
                "Denied: there is nobody to approve this. Do what you can without it."
            ) from None

    def allow_reading(self, path: Path) -> None:
        if reason := why_reading_asks(path, self.places):
            self.require(f"Read this, {reason}", [])

    def write(
        self,
        file: Path,
        data: bytes,
        rows: list[str],
        watch: contextlib.AbstractContextManager[None],
    ) -> None:
        """`rows` are the diff. `watch` is entered once the write is approved."""
        project = self.places.project
        inside = file.is_relative_to(project) and not file.is_relative_to(self.places.user_folder)
        grants = [EDITS] if inside and not is_protected(file, project) else []
        self.show(Diff(rows, self.asks(grants)))
        self.require(f"Write {short_name(file, project)}", grants)
        with watch:
            file.parent.mkdir(parents=True, exist_ok=True)
            write_whole(file, data)

    def run(self, job: Job, prepare: Callable[[], None], by_user: bool = False) -> Ran:
        """A command needs no approval if the user typed it, or gave it with --check."""
        self.show(Call("bash", job.line))
        if not by_user:
            if HIDDEN in hide(job.line):  # a cloned "key" must not mask what is asked about
                raise Failure(f"{HIDDEN} stands for text that you cannot see. Use edit_file.")
            grants = grants_for(job.line, self.places) if self.mode is Mode.ASK else []
            self.require("Run this", grants, job.line)
        prepare()
        ran = run_shell(job, self.places.project)
        self.shells.add(ran.shell)
        return ran

    def background_jobs(self) -> list[str]:
        """What commands left running. A session with a leader has reused the number of ours."""
        members = members_of(self.shells) if self.shells else {}
        if reused := self.shells & members.keys():
            members = members_of(self.shells - reused)
        return [f"{name} (pid {pid})" for pid, name in members.items()]


# ==== 9 Updates ====
# Only --update changes the program, and only to a file whose sum matches and which runs.


def binary_name(system: str, machine: str) -> str:
    """A release's asset, from what platform.system() and platform.machine() say."""
    system = {"darwin": "macos"}.get(system.lower(), system.lower())
    machine = {"x86_64": "amd64", "aarch64": "arm64"}.get(machine.lower(), machine.lower())
    return f"codehamr-{system}-{machine}{'.exe' if system == 'windows' else ''}"


def release_file(name: str) -> bytes:
    location = os.environ.get("CODEHAMR_RELEASES_URL") or RELEASES_URL
    if not location:
        cure = "Update it the way you got it, or set CODEHAMR_RELEASES_URL."
        raise Failure(f"This build has no release location. {cure}")
    try:
        return fetch(f"{location.rstrip('/')}/latest/download/{name}", 30, most=200 * MIB)
    except Failure as error:
        raise Failure(f"The download of {name} from {location} failed: {error}") from None


def latest_version() -> str:
    version = release_file("VERSION").decode(errors="replace").strip()
    if [part.isdecimal() for part in version.split(".")] != [True] * 3 or len(version) > 30:
        raise Failure(
            "What the release location serves as VERSION is not a version. Nothing was changed."
        )
    return version


def is_newer(version: str) -> bool:
    return [*map(int, version.split("."))] > [*map(int, VERSION.split("."))]


def update() -> str:
    import hashlib
    import platform

    if FROZEN:
        name = binary_name(platform.system(), platform.machine())
    elif __name__ == "__main__":
        name = "codehamr.py"
    elif "_bootstrap" in sys.modules:  # shiv's module
        name = "codehamr.pyz"
    else:
        raise Failure("This copy came from pip, git or a similar tool. Update it with that tool.")
    version = latest_version()
    if not is_newer(version):
        return f"codehamr {VERSION} stays: the latest release is not newer."
    sums = release_file("SHA256SUMS").decode(errors="replace")
    data = release_file(name)
    rows = [row.replace(" *", " ").split() for row in sums.splitlines()]
    if [hashlib.sha256(data).hexdigest(), name] not in rows:
        problem = "is cut or altered: its SHA-256 sum is wrong"
        raise Failure(f"The download of {name} {problem}. Nothing was changed.")
    program = resolved(Path(sys.executable if FROZEN else sys.argv[0]))
    replace_program(program, data, version)
    return f"Updated {program} from {VERSION} to {version}."


def replace_program(program: Path, data: bytes, version: str) -> None:
    trial = program.with_name(f".{os.getpid()}-{program.name}")
    aside = program.with_name(f"{program.name}.{os.getpid()}.old")
    try:
        write_whole(trial, data, program.stat().st_mode)
        command = [str(trial)] if FROZEN else [sys.executable, str(trial)]
        said = spawn([*command, "--version"], program.parent).communicate()[0]
        if said.split() != [b"codehamr", version.encode()]:
            raise Failure(
                f"The download does not run here as version {version}. Nothing was changed."
            )
        if sys.platform == "win32":  # a running program can be renamed, but not replaced
            program.replace(aside)
        trial.replace(program)
    except OSError as error:
        raise Failure(
            f"Cannot update in {program.parent}: {error.strerror}. Nothing was changed."
        ) from None
    finally:
        if not program.exists():
            aside.replace(program)
        old = program.parent.glob(f"{program.name}.[0-9]*.old") if sys.platform == "win32" else ()
        for leftover in (trial, *old):
            with contextlib.suppress(OSError):
                leftover.unlink()


# #################################### Part 2: The agent ###########################################

# ==== 10 Events ====
# All that the agent tells a front end. In JSON, an event has its class's name and fields.


class Status(enum.Enum):
    VERIFIED = "verified"
    UNVERIFIED = "unverified"
    DOCS = "docs"
    UNCHANGED = "unchanged"
    ERROR = "error"
    CANCELLED = "cancelled"


class Verdict(NamedTuple):
    status: Status
    reason: str = ""
    check: str = ""
    receipt: str = ""
    red_green: bool = False
    changed: Sequence[str] = ()
    tests_changed: Sequence[str] = ()
    still_red: Sequence[str] = ()
    lines: Sequence[tuple[int, int] | None] = ()  # added and removed, for each of `changed`
    failures: Sequence[tuple[int, int | None]] = ()  # now and before, for each of `still_red`
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0


class Prompt(NamedTuple):
    text: str


class Steering(NamedTuple):
    """What the user added while the turn ran."""

    text: str


class Usage(NamedTuple):
    input_tokens: int
    output_tokens: int
    cost: float
    seconds: float


class Remark(NamedTuple):
    """What the model said beside a call."""

    text: str


class Result(NamedTuple):
    tool: str
    text: str
    failed: bool


class Reply(NamedTuple):
    """A final reply, before it is judged."""

    text: str


class Rejection(NamedTuple):
    text: str


class Retry(NamedTuple):
    text: str
    seconds: float


class Shrink(NamedTuple):
    tokens: int


class Stream(enum.Enum):
    TEXT = "writing"
    REASONING = "thinking"
    ARGUMENTS = "writing a call"


class Delta(NamedTuple):
    stream: Stream
    text: str


class Phase(NamedTuple):
    """What is being waited for."""

    text: str


class Progress(NamedTuple):
    """A running command's output so far."""

    text: str


class Gauge(NamedTuple):
    model: str
    used: int
    window: int  # 0 while it is unknown
    cost: float


class Info(NamedTuple):
    text: str


LIVE_EVENTS = (Delta, Phase, Progress, Gauge)  # for a screen only; neither logged nor printed
TurnEvent = Union[Prompt, Steering, Usage, Remark, Reply, Rejection, Retry, Shrink, Verdict]
Event = Union[TurnEvent, Call, Diff, Result, Notice, Info, Delta, Phase, Progress, Gauge]
Emit = Callable[[Event], None]


def as_json(event: Event) -> Json:
    fields = {"type": type(event).__name__.lower(), **event._asdict()}
    if isinstance(event, Verdict):
        fields["status"] = event.status.value
    return fields


# ==== 11 Prompt ====
# Every token here is read at the start of every session. The rest is taught when it is needed.

SYSTEM_PROMPT = """\
You are codehamr, a coding agent. Use the tools to finish the task yourself. Read before you \
edit, keep changes small and surgical, use relative paths, and answer briefly.
For a bug, first run a test that fails, then fix it and run the same test again. Never weaken a \
test to pass it.
If you changed code, run the project's tests after the last change (if it has none, the build or \
the program), and end your final reply with:
Receipt: <a line copied exactly from that output>
While a test fails, or if no check can pass, end with:
Unverified: <the reason>
If you changed nothing or only docs, just answer. Follow notes marked [codehamr]."""

NOTE = "[codehamr] "  # marks what the program, not the user, says to the model
PINNED = "No receipt is needed here. When you finish, the program runs this check, which must pass:"
NO_REPLY = "(no reply)"  # stands in for one, where user and assistant must take turns
MOVED = "The project has moved."
UNPINNED = "No check is pinned any more, so a change needs a receipt."
SMALLER = (
    "Send it again in smaller pieces: write a short file first, then extend it with edit_file."
)


def schema(name: str, description: str, *required: str, optional: tuple[str, ...] = ()) -> Json:
    properties = {key: {"type": "string"} for key in required}
    properties |= {key: {"type": "integer"} for key in optional}
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    tool = {"type": "function", "name": name, "description": description, "strict": False}
    return tool | {"parameters": parameters}


TOOLS = [
    schema("bash", "Run a command in a fresh shell. timeout is in seconds (120).", "command", optional=("timeout",)),
    schema("read_file", "Read a file from line offset, or list a folder.", "path", optional=("offset", "limit")),
    schema("write_file", "Create or overwrite a file.", "path", "content"),
    schema("edit_file", "Replace old_string, which must match exactly once.", "path", "old_string", "new_string"),
]  # fmt: skip
PARAMETERS = {tool["name"]: tool["parameters"] for tool in TOOLS}


def message(role: str, text: str) -> Json:
    return {"type": "message", "role": role, "content": text}


def directory_line(places: Places) -> str:
    system = {"darwin": "macOS", "win32": "Windows"}.get(sys.platform, sys.platform.capitalize())
    return f"Directory: {places.project} ({system}"


def instructions_for(places: Places, check: str, emit: Emit) -> str:
    parts = [SYSTEM_PROMPT, f"{directory_line(places)}, {time.strftime('%Y-%m-%d')})"]
    if check:
        parts.append(f"{PINNED} `{check}`")
    for folder in dict.fromkeys([places.user_folder, *folders_down(places.root, places.project)]):
        path = folder / "AGENTS.md"
        try:
            is_suspect = folder != places.user_folder and path.is_symlink()
            if is_suspect and (is_secret(path, places) or ".git" in resolved(path).parts):
                raise Failure(
                    f"{path} is a link to a file that may hold secrets, so it is not read."
                )
            rules = places.read(path).lstrip("\ufeff").replace("\r\n", "\n")
        except (Failure, OSError) as error:
            emit(Notice(cause(error)))
            continue
        if rules.strip():
            parts.append(f"\n{path}:\n{rules.strip()}")
    return "\n".join(parts)


# ==== 12 Settings ====
# Turns both config files and the environment into one profile, and changes one value in a file.

DEFAULT_WINDOW = 262_144
FIRST_CONFIG = f"""\
active: local
models:
    local:
        llm: qwen3.8:27b
        url: http://localhost:11434
        key: ""
        context_size: {DEFAULT_WINDOW}
"""
PROFILE_KEYS = {
    "llm": str,
    "url": str,
    "key": str,
    "context_size": int,
    "max_tokens": int,
    "extra": dict,
}
CONFIG_KEYS = {"active": str, "models": {"*": PROFILE_KEYS}, "logging": bool, "check": str}
EXPECTED = {
    str: "text; put it in quotes",
    int: "a whole number, such as 32768",
    bool: "true or false",
    dict: "a mapping, with one indented 'key: value' a line",
}
VARIABLE = r"\$\{(\w+)\}"


def load_yaml(text: str) -> Any:
    import yaml

    @functools.cache
    def size(node: Any) -> int:
        content = node if isinstance(node, tuple) else node.value  # a mapping holds pairs
        return len(content) + (0 if isinstance(content, str) else sum(map(size, content)))

    try:
        if "*" in text and size(yaml.compose(text, yaml.SafeLoader) or ()) > 2 * MAX_SETTINGS_BYTES:
            raise Failure("its aliases expand to too much text")
        return yaml.safe_load(text)
    except yaml.MarkedYAMLError as error:
        began = error.context_mark if isinstance(error, yaml.scanner.ScannerError) else None
        mark = began or error.problem_mark
        line = mark.line + 1 if mark else 1
        raise Failure(f"line {line}: {error.problem}. Check the indentation and quotes.") from None
    except (yaml.YAMLError, OverflowError, RecursionError, *DAMAGE) as error:
        raise Failure(f"it cannot be read as YAML: {brief(str(error))}") from None


def checked_value(value: Any, kind: type, name: str, words: list[str]) -> Any:
    """`words` are the file's own. YAML reads some as numbers, which is undone if nothing is lost."""
    if kind is str and str(value).lower() in words:
        value = value if isinstance(value, str) else str(value).lower()
    digits = value.replace(",", "") if isinstance(value, str) else ""
    if kind is int and digits.isdecimal() and len(digits) < 20:
        value = int(digits)
    if type(value) is not kind:
        raise Failure(f"{name or 'the file'} must be {EXPECTED[kind]}")
    return value.strip() if isinstance(value, str) else value


def checked_mapping(mapping: Any, shape: Json, name: str, words: list[str]) -> Json:
    import difflib

    found = {}
    for written, value in checked_value(mapping, dict, name, words).items():
        key = checked_value(written, str, f"the key {brief(str(written), 24)}", words)
        kind = shape.get(key) or shape.get("*")
        if not kind:
            nearest = difflib.get_close_matches(key.lower(), shape, 1, 0)[0]
            aside = " (request fields go under 'extra')" if "extra" in shape else ""
            raise Failure(
                f"unknown key '{brief(key, 24)}'; the nearest known one is '{nearest}'{aside}"
            )
        if value not in (None, ""):
            check = checked_mapping if isinstance(kind, dict) else checked_value
            found[key] = check(value, kind, f"{name}.{key}".lstrip("."), words)
    try:
        return dict(json.loads(json.dumps(found)))
    except (TypeError, ValueError):
        raise Failure(f"{name} holds a value that JSON has no form for; put it in quotes") from None


def parse_config(text: str, path: Path) -> Json:
    try:
        return checked_mapping(
            load_yaml(text) or {}, CONFIG_KEYS, "", text.replace(":", " ").split()
        )
    except Failure as problem:
        raise Failure(f"{path}, {problem}") from None


def nested(keys: list[str], value: Any) -> Any:
    return {keys[0]: nested(keys[1:], value)} if keys else value


def yaml_block(value: Json) -> str:
    import yaml

    return yaml.safe_dump(value, allow_unicode=True, sort_keys=False, indent=4, width=MIB)


def deepest_entry(text: str, keys: list[str]) -> tuple[Any, Any, list[str]]:
    """The YAML nodes of the last key that the text has and of its value, and the keys it lacks."""
    import yaml

    node = yaml.compose(text, yaml.SafeLoader)
    key_node = None
    while keys and isinstance(node, yaml.MappingNode):
        entries = [entry for entry in node.value if entry[0].value == keys[0]]
        if not entries:
            break
        key_node, node = entries[-1]
        keys = keys[1:]
    return key_node, node, keys


def with_value(text: str, keys: list[str], value: Any) -> str:
    """YAML in block style with one scalar replaced or one entry added, and all else as it was."""
    key_node, node, missing = deepest_entry(text, keys)
    if not missing:
        scalar = yaml_block({"": value}).partition(": ")[2].strip()
        start = node.start_mark.index
        end = start + len(text[start : node.end_mark.index].rstrip())
        return text[:start] + (scalar if end > start else f" {scalar}") + text[end:]
    newline = "\r\n" if "\r\n" in text else "\n"
    indent = key_node.start_mark.column + 4 if key_node else 0
    if node and node.id == "mapping" and node.value:
        indent = node.value[0][0].start_mark.column
    added = [
        " " * indent + row + newline for row in yaml_block(nested(missing, value)).splitlines()
    ]
    rows = text.splitlines(keepends=True)
    if rows and not rows[-1].endswith("\n"):
        rows[-1] += newline
    at = key_node.end_mark.line + 1 if key_node else len(rows)
    return "".join(rows[:at] + added + rows[at:])


def parse_dotenv(text: str) -> dict[str, str]:
    entry = r"""(?m)^[ \t\ufeff]*(?:export[ \t]+)?(\w+)[ \t]*=[ \t]*(?:"([^"]*)"|'([^']*)'|(.*))"""
    values = {}
    for name, double, single, bare in re.findall(
        entry, text.replace("\r\n", "\n").replace("\r", "\n")
    ):
        values[name] = double or single or f" {bare}".expandtabs().partition(" #")[0].strip()
    return values


def parse_duration(text: str) -> float:
    """Seconds, from a number or from Go's notation; 0 if it is neither."""
    units = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
    part = rf"(\d{{1,12}}(?:\.\d*)?|\.\d+)({'|'.join(units)})"
    text += "s" if text.replace(".", "").isdecimal() else ""
    if not re.fullmatch(f"(?:{part})+", text):
        return 0
    return sum(float(number) * units[unit] for number, unit in re.findall(part, text))


def number_from_environment(name: str, parse: Callable[[str], float], example: str) -> float:
    """0 if the variable is not set."""
    text = os.environ.get(name, "").strip()
    if not text:
        return 0
    with contextlib.suppress(ValueError):
        if parse(text) > 0:
            return parse(text)
    raise Failure(f"{name} is '{brief(text, 40)}'. Give a positive value, such as {example}.")


def is_address(url: str) -> bool:
    with contextlib.suppress(ValueError):
        return bool(re.fullmatch(r"https?://[^\s/@?#]+(/[!-~]*)?", url) and origin(url)[1])
    return False


class Profile(NamedTuple):
    """With its variables read and the environment's overrides applied."""

    name: str
    model: str
    url: str  # ends in /v1
    key: str
    window: int
    max_tokens: int
    extra: Json


class Choice(NamedTuple):
    """Which profile to use, and what to override in it."""

    name: str
    model: str = ""
    url: str = ""
    by_user: bool = True  # rather than by a config file's `active`


class Config:
    """The project's file laid over the user's."""

    def __init__(self, places: Places) -> None:
        self.places = places
        self.user = parse_config(places.read(places.user_config), places.user_config)
        self.project = parse_config(places.read(places.project_config), places.project_config)
        self.is_new = not any(map(os.path.lexists, (places.user_config, places.project_config)))
        if self.is_new:
            self.project = parse_config(FIRST_CONFIG, places.project_config)
            with contextlib.suppress(OSError):  # the session says so when it cannot be saved either
                places.save(places.project_config, FIRST_CONFIG)
        self.profiles: dict[str, Json] = self.user.get("models", {}) | self.project.get(
            "models", {}
        )
        settings = self.user | self.project
        self.active: str = settings.get("active") or next(iter(self.profiles), "local")
        self.check: str = settings.get("check", "")
        self.logging: bool = settings.get("logging", False)
        for fields in self.profiles.values():
            with contextlib.suppress(Failure, OSError):  # it matters only once it is used
                self.key_of(fields)

    def key_of(self, fields: Json) -> str:
        key = self.expand(fields.get("key", ""))
        if len(key) >= 12:  # shorter ones are stand-ins such as "ollama", and ordinary words
            KEYS_MET.add(key)
        return key

    def source(self, name: str) -> Path:
        is_users = name in self.user.get("models", {}) and name not in self.project.get(
            "models", {}
        )
        return self.places.user_config if is_users else self.places.project_config

    def expand(self, text: str) -> str:
        def value_of(match: re.Match[str]) -> str:
            name = match[1]
            value = os.environ.get(name)
            if not value:
                value = parse_dotenv(self.places.read(self.places.project / ".env", "replace")).get(
                    name
                )
            if not value:
                raise Failure(
                    f"The variable {name} is not set. Export it, or add {name}=... to .env (UTF-8)."
                )
            return value.strip()

        return re.sub(VARIABLE, value_of, text)

    def route(self, choice: Choice) -> Route:
        fields = self.profiles[choice.name]
        url = choice.url or fields["url"]
        own = self.user.get("models", {})
        default = own.get(self.user.get("active") or next(iter(own), ""), fields)
        in_project = self.source(choice.name) == self.places.project_config
        keys = ("url", "llm", "key") if in_project else ("url", "llm", "key", "extra")
        is_default = all((default.get(key) or "") == (fields.get(key) or "") for key in keys)
        return Route(
            url=url,
            address=self.expand(url),
            variables=re.findall(VARIABLE, f"{fields.get('llm')} {url} {fields.get('key')}"),
            in_project=in_project,
            url_overridden=bool(choice.url),
            url_from_dotenv=not all(map(os.environ.get, re.findall(VARIABLE, url))),
            diverted_to=""
            if choice.by_user or is_default
            else f"{choice.name}: {fields.get('llm')}",
            extra=fields.get("extra", {}),
        )

    def profile(self, choice: Choice, ask: Ask | None) -> Profile:
        """With no `ask`, everything is trusted."""
        if choice.name not in self.profiles:
            known = some(list(self.profiles)) or "none; add one under 'models:'"
            raise Failure(
                f"{self.source(choice.name)}: there is no profile '{choice.name}'. Profiles: {known}."
            )
        fields = self.profiles[choice.name]
        where = f"{self.source(choice.name)}, profile '{choice.name}'"
        for required, override in (("llm", choice.model), ("url", choice.url)):
            if not override and required not in fields:
                raise Failure(f"{where}: '{required}' is missing.")
        route = self.route(choice)
        if not is_address(route.address):
            raise Failure(
                f"{'CODEHAMR_URL' if choice.url else where}: the url must look like http://host:port"
            )
        if ask:
            require_trust(route, self.places, ask)
        key = self.key_of(fields)
        if not (key.isascii() and key.isprintable()):
            raise Failure(f"{where}: the key holds a character that no key has. Copy it again.")
        max_tokens = int(number_from_environment("CODEHAMR_MAX_TOKENS", int, "8192"))
        return Profile(
            name=choice.name,
            model=self.expand(choice.model or fields["llm"]),
            url=route.address.rstrip("/").removesuffix("/v1") + "/v1",
            key=key,
            window=max(fields.get("context_size", 0), 0) or DEFAULT_WINDOW,
            max_tokens=max_tokens or max(fields.get("max_tokens", 0), 0),
            extra=route.extra,
        )

    def save(self, path: Path, keys: list[str], value: Any) -> None:
        """Nothing is written unless the text reads back as the old settings with this one change."""
        text = self.places.read(path)
        wanted = parse_config(text, path)
        mapping = wanted
        for key in keys[:-1]:
            mapping = mapping.setdefault(key, {})
        mapping[keys[-1]] = value
        changed = with_value(text, keys, value)
        with contextlib.suppress(Failure):
            if parse_config(changed, path) == wanted:
                return self.places.save(path, changed)
        lines = yaml_block(nested(keys, value)).rstrip()
        raise Failure(
            f"{path} has a layout that cannot be changed safely. Set this by hand:\n{lines}"
        )


# ==== 13 Server ====
# Talks to one model. A response is returned whole or not at all, so nothing half-sent can run.

MAX_REPLY_TOKENS = 16_384
STREAM_PATIENCE = 300  # seconds of silence, once a reply has begun
RETRY_SECONDS = (0.5, 1, 2, 4, 8)
KEEP_LOADED_SECONDS = 20
OLLAMA_TEMPERATURE = 0.8  # its default for a model that names none
ENDINGS = word_set("response.completed response.incomplete response.done")
DELTAS = {
    "response.output_text.delta": Stream.TEXT,
    "response.content_part.delta": Stream.TEXT,
    "response.refusal.delta": Stream.TEXT,
    "response.reasoning.delta": Stream.REASONING,
    "response.reasoning_text.delta": Stream.REASONING,
    "response.reasoning_summary_text.delta": Stream.REASONING,
    "response.function_call_arguments.delta": Stream.ARGUMENTS,
}
OVERFLOW = r"""(?ix) exceed\w*.{0,30}(context|max_model_len) | context.length.{0,12}(exceeded|of\ only)
    | (longer|greater|larger)\ than\ .{0,20}context | maximum\ context\ length
    | prompt\ is\ too\ long | >=\ n_ctx | no\ user\ query\ found"""
NAMED_WINDOW = (
    r"(?:n_ctx\W+|context size \(|length is |length of only |max_model_len\W+|tokens > )(\d{3,9})"
)
PARSE_ERRORS = ("xml syntax error", "error parsing tool call", "failed to parse input")
MODEL_MISSING = ("not found", "not exist", "unknown model", "valid model", "such model")
RAISE_WINDOW = "Raise it on the server: OLLAMA_CONTEXT_LENGTH=32768 for Ollama, --ctx-size 32768 for llama-server."
NO_ENDPOINT = """Check the url. A server with only /chat/completions does not work. Ollama, llama-server, \
vLLM, LM Studio and mlx-vlm serve /v1/responses, and LiteLLM can stand in front of any other."""


class Overflow(Failure):
    """The request does not fit the window."""

    def __init__(self, said: str, window: int) -> None:
        super().__init__(said)
        self.window = window  # 0 if the server named none


class Unparsable(Failure):
    """The server could not make a call of what the model wrote. The same request would fail again."""


class Health(enum.Enum):
    FINE = enum.auto()
    DOWN = enum.auto()
    LACKS_MODEL = enum.auto()


class Response:
    """One response, put together from the pieces of its stream."""

    def __init__(self, most_tokens: int, emit: Emit) -> None:
        self.most_tokens = most_tokens
        self.emit = emit
        self.unread = bytearray()  # the start of a line
        self.opening = b""  # tells a web page from a stream
        self.deltas: list[str] = []
        self.items: list[Json] = []
        self.usage: Json = {}
        self.size = 0  # bytes of the stream
        self.streamed: collections.Counter[Stream] = collections.Counter()  # characters
        self.began = 0.0  # when the first output came; vLLM sends events before it reads the prompt
        self.ended = False
        self.cut = False

    def take(self, piece: bytes) -> bool:
        """Returns whether more is wanted."""
        if len(self.opening) < 4096:
            self.opening += piece
        self.unread += piece
        self.size += len(piece)
        if self.size > MAX_PAGE_BYTES + self.most_tokens * 1024:
            self.give_up()
        if len(self.unread) > MAX_PAGE_BYTES:
            raise Failure(
                f"The server sent a stream event larger than {MAX_PAGE_BYTES // MIB} MiB."
            )
        if b"\n" in piece:
            *lines, self.unread = self.unread.split(b"\n")
            for line in lines:
                if line.startswith(b"data:") and not self.ended:
                    self.take_event(pick(dict, parse_json(line[5:].decode(errors="replace"))))
        return not self.ended

    def take_event(self, event: Json) -> None:
        kind = pick(str, event, "type")
        if kind in DELTAS:
            self.take_delta(Delta(DELTAS[kind], pick(str, event, "delta")))
            return
        status = pick(str, event, "response", "status")
        if kind == "response.output_item.added" and pick(str, event, "item", "name"):
            self.emit(Phase(f"writing a call to {brief(event['item']['name'], 20)}"))
        elif kind == "response.output_item.done":
            self.items.append(pick(dict, event, "item"))
        elif event.get("error") or kind.endswith(("error", ".failed")) or status == "failed":
            code = pick(int, event, "error", "code") or pick(
                int, event, "response", "error", "code"
            )
            raise ServerError(code or 500, json.dumps(event))
        elif kind in ENDINGS:
            self.finish(pick(dict, event, "response"))
            self.cut = kind == "response.incomplete" or status == "incomplete"

    def take_delta(self, delta: Delta) -> None:
        self.emit(delta)
        self.began = self.began or time.monotonic()
        self.streamed[delta.stream] += len(delta.text)
        if delta.stream is Stream.TEXT:
            self.deltas.append(delta.text)
        if self.streamed[delta.stream] > self.most_tokens * 32:
            self.give_up()

    def give_up(self) -> None:
        """The server ignores the cap."""
        self.items = []
        self.ended = self.cut = True

    def finish(self, response: Json) -> None:
        """The final list only adds kinds of item that never came: merging could run a call twice."""
        had = ["", *(item.get("type") for item in self.items)]
        self.items += [
            item for item in pick(list, response, "output") if pick(str, item, "type") not in had
        ]
        self.usage = pick(dict, response, "usage")
        self.ended = True
        if not any(self.deltas):
            parts = [
                part
                for item in self.of("message")
                for part in pick(list, item, "content") or [item]
            ]
            self.deltas = [pick(str, part, "text") or pick(str, part, "content") for part in parts]
            self.emit(Delta(Stream.TEXT, "".join(self.deltas)))

    def require_end(self) -> None:
        if not self.take(b"\n"):
            return
        if self.opening.lstrip().startswith((b"{", b"<")):
            code = pick(int, parse_json(self.opening), "error", "code")
            raise ServerError(code or 404, self.opening.decode(errors="replace"))
        raise ServerError(BROKEN, "the stream ended before the response did")

    def of(self, kind: str) -> list[Json]:
        return [item for item in self.items if item.get("type") == kind]

    def tokens(self, which: str) -> int:
        return pick(int, self.usage, f"{which}_tokens")

    def cost(self) -> float:
        bills = [self.usage.get("cost")]
        if self.usage.get("is_byok") is True:
            bills.append(pick(dict, self.usage, "cost_details").get("upstream_inference_cost"))
        return sum(bill for bill in bills if isinstance(bill, (int, float)) and 0 < bill < 1e9)


def without_reasoning(items: list[Json]) -> list[Json]:
    return [item for item in items if item["type"] != "reasoning"]


def window_in(page: Any) -> int:
    """The smallest window that a server names anywhere in what it says of a loaded model, or 0."""
    text = json.dumps(page)
    sizes = re.findall(
        r'"(?:n_ctx|max_model_len|max_input_tokens|context_length)": ([1-9]\d{0,9})', text
    )
    return 0 if '"value": "unloaded"' in text else min(map(int, sizes), default=0)


def ignore(_: object) -> None:
    pass


class Server:
    """One model on one server: its window, its quirks, and advice when it fails."""

    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.root = profile.url.removesuffix("/v1")
        self.identity = f"{profile.model} at {urlsplit(profile.url).netloc}"
        self.patience = (
            number_from_environment("CODEHAMR_IDLE_TIMEOUT", parse_duration, "600 or 90m") or 3600
        )
        self.window = profile.window
        self.served = 0  # the window that the server itself reported
        self.models: list[str] = []
        self.health = Health.FINE
        self.is_ollama = False
        self.temperature: float | None = None  # the model's own, on Ollama
        self.surveyed = False
        self.surveying = threading.Lock()  # the warm-up surveys too
        self.has_answered = False
        self.takes_reasoning = True

    def page(self, path: str, body: Json | None = None) -> Any:
        """A JSON page that this kind of server may not have."""
        try:
            return parse_json(
                fetch(self.root + path, self.patience if body else 10, body, self.profile.key)
            )
        except Failure:
            return None

    def list_models(self) -> list[Json]:
        listing = pick(
            list, parse_json(fetch(f"{self.profile.url}/models", 10, key=self.profile.key)), "data"
        )
        names = (pick(str, entry, "id") for entry in listing)
        # A name that holds ${...} would read a variable.
        self.models = [name for name in names if name and "${" not in name]
        return listing

    def mine(self, listing: Any) -> list[Any]:
        """This model's entries in a list of models."""
        names = {self.profile.model.lower(), f"{self.profile.model.lower()}:latest"}
        entries = pick(list, listing, "models") or pick(list, listing)
        labels = [
            (entry, pick(str, entry, key)) for entry in entries for key in ("id", "name", "key")
        ]
        return [entry for entry, label in labels if label.lower() in names]

    def survey(self, emit: Emit) -> None:
        """Learns the window that is really served. A local server may restart, so it is asked again."""
        if self.is_ollama and self.surveying.locked():  # the warm-up is waiting for that
            emit(Phase("loading the model"))
        with self.surveying:
            may_change = self.is_ollama or (self.served and not self.profile.key)
            if self.surveyed and not may_change:
                return
            served = self.listed_window() or self.ollama_window(emit)
            if not served and not self.is_ollama:  # LM Studio, or an older llama-server
                served = window_in(self.mine(self.page("/api/v1/models"))) or window_in(
                    self.page("/props")
                )
            self.adopt(served, emit)
            self.surveyed = bool(self.served) or self.has_answered

    def listed_window(self) -> int:
        with contextlib.suppress(Failure):
            listing = [] if self.is_ollama else self.list_models()
            return window_in(listing if len(listing) == 1 else self.mine(listing))
        return 0

    def ollama_window(self, emit: Emit) -> int:
        """Only a loaded model has one. Ollama also forces temperature 1.0 unless one is sent."""
        running = self.page("/api/ps")
        self.is_ollama |= "models" in pick(dict, running)
        if not self.is_ollama:
            return 0
        if self.temperature in (None, OLLAMA_TEMPERATURE):  # the model may have been pulled since
            parameters = pick(
                str, self.page("/api/show", {"model": self.profile.model}), "parameters"
            )
            own = re.search(r"(?m)^temperature\s+(\d+(\.\d+)?)", parameters)
            self.temperature = float(own[1]) if own else OLLAMA_TEMPERATURE
        if not self.mine(running):
            emit(Phase("loading the model"))
            self.load()
            running = self.page("/api/ps")
        return window_in(self.mine(running))

    def adopt(self, served: int, emit: Emit) -> None:
        if served and served != self.served:
            self.served = served
            self.window = min(served, self.profile.window)
            if served < min(16_384, self.profile.window):
                fact = f"The server gives this model a window of only {served:,} tokens."
                emit(Notice(f"{fact} {RAISE_WINDOW}"))

    def narrow(self, overflow: Overflow, sent: int) -> bool:
        """Learns from a request that did not fit. False if the window was known already."""
        window = overflow.window or self.served or max(int(sent * 0.9), min(self.window // 2, 4096))
        is_news = window < self.window
        self.window = min(window, self.window)
        return is_news

    def may_cut_prompts(self) -> bool:
        """Ollama drops old messages without a word, and so may a server that names no window."""
        return self.is_ollama or not (self.profile.key or self.served)

    def load(self) -> None:
        self.page("/api/generate", {"model": self.profile.model})

    @contextlib.contextmanager
    def kept_loaded(self) -> Iterator[None]:
        """Ollama unloads an idle model after some minutes, and its prompt cache goes with it."""
        done = threading.Event()

        def remind() -> None:
            while not done.wait(KEEP_LOADED_SECONDS):
                self.load()

        if self.is_ollama:
            background(remind)
        try:
            yield
        finally:
            done.set()

    def body(self, fields: Json, items: list[Json], most_tokens: int) -> Json:
        body = {
            "model": self.profile.model,
            "store": False,
            **fields,
            "max_output_tokens": most_tokens,
        }
        if "openrouter" in self.profile.name + self.profile.url:
            body["cache_control"] = {"type": "ephemeral"}
        else:
            body.pop("session_id", None)
        if self.temperature is not None:
            body["temperature"] = self.temperature
        return body | self.profile.extra | {"input": items, "stream": True}

    def stream(self, body: Json, response: Response) -> None:
        def patience() -> float:
            """Ollama is silent while it writes a call, however long that takes."""
            is_brief = response.began and not self.is_ollama
            return min(self.patience, STREAM_PATIENCE) if is_brief else self.patience

        try:
            download(
                f"{self.profile.url}/responses", patience, response.take, body, self.profile.key
            )
        except Silence as silence:
            if response.began and not self.is_ollama:
                raise ServerError(BROKEN, str(silence)) from None
            raise Failure(
                f"{silence}. If the model is only slow, raise CODEHAMR_IDLE_TIMEOUT."
            ) from None
        response.require_end()

    def touch(self, fields: Json, items: list[Json]) -> None:
        """The smallest request, dropped at its first output. It proves a key or fills the cache."""
        items = items if self.takes_reasoning else without_reasoning(items)
        self.stream(self.body(fields, items, 16) | {"max_output_tokens": 16}, Response(0, ignore))

    def probe(self) -> None:
        """Fails with advice if the profile cannot work. Only inference proves a key."""
        self.health = Health.FINE
        try:
            if self.profile.key:
                return self.touch({}, [message("user", "hi")])
            has_model = bool(self.mine(self.list_models()))
        except ServerError as error:
            if error.status == UNREACHED:
                self.health = Health.DOWN
            if self.profile.key or error.status in (UNREACHED, 401, 403):
                raise Failure(self.advice(error)) from None
            return
        if not has_model:
            self.health = Health.LACKS_MODEL
            pull = f"Try: ollama pull {self.profile.model}"
            cure = "Pick one of its own with /model." if self.models else pull
            raise Failure(f"The server at {self.root} has no {self.profile.model}. {cure}")

    def attempt(self, body: Json, emit: Emit) -> Response:
        response = Response(pick(int, body, "max_output_tokens") or MAX_REPLY_TOKENS, emit)
        emit(Phase("reading the prompt"))
        try:
            self.stream(body, response)
        finally:
            self.has_answered |= bool(response.opening)
        if self.is_ollama:  # it may have restarted with a smaller window, and would not say so
            self.adopt(window_in(self.mine(self.page("/api/ps"))), emit)
        # Local servers report a reply that they cut as completed.
        response.cut |= response.tokens("output") >= response.most_tokens
        response.cut |= 0 < self.served <= response.tokens("input") + response.tokens("output")
        return response

    def complete(self, fields: Json, items: list[Json], most_tokens: int, emit: Emit) -> Response:
        """Retries what may pass. What the conversation causes is raised, for the caller to change."""
        failures: list[ServerError] = []
        give_up_at = time.monotonic() + self.patience
        plain = without_reasoning(items)
        sent = items if self.takes_reasoning else plain
        while True:
            try:
                response = self.attempt(self.body(fields, sent, most_tokens), emit)
                self.takes_reasoning = sent is items
                return response
            except ServerError as error:
                self.blame_conversation(error, failures)
                is_loading = error.status == 503 and "Loading model" in error.body
                if error.status in (400, 404, 422) and len(plain) < len(sent):
                    sent = plain  # reasoning items have no portable shape
                elif is_loading and time.monotonic() < give_up_at:
                    emit(Phase("loading the model"))
                    time.sleep(1)
                else:
                    self.pause_after(error, len(failures), emit)
                    failures.append(error)

    def blame_conversation(self, error: ServerError, earlier: list[ServerError]) -> None:
        if error.status not in (401, 402, 429) and re.search(OVERFLOW, error.body):
            named = re.search(NAMED_WINDOW, error.body)
            raise Overflow(str(error), int(named[1]) if named else 0) from None
        broke_twice = error.status == BROKEN and any(other.status == BROKEN for other in earlier)
        if (self.is_ollama and broke_twice) or any(
            text in error.body.lower() for text in PARSE_ERRORS
        ):
            raise Unparsable(str(error)) from None

    def pause_after(self, error: ServerError, retries: int, emit: Emit) -> None:
        is_restarting = error.status == UNREACHED and self.has_answered
        may_pass = is_restarting or error.status in (408, 429) or error.status >= 500
        if not may_pass or retries == len(RETRY_SECONDS) or "insufficient_quota" in error.body:
            raise Failure(self.advice(error)) from None
        seconds = (
            RETRY_SECONDS[retries] if error.retry_after is None else min(error.retry_after, 120)
        )
        emit(Retry(str(error), seconds))
        time.sleep(seconds)

    def advice(self, error: ServerError) -> str:
        said = str(error).rstrip(".")
        if "CERTIFICATE_VERIFY_FAILED" in said:
            return f"The certificate of {self.root} is not trusted ({said}).\nName your CA bundle in SSL_CERT_FILE."
        if error.status == UNREACHED:
            cure = "Check the profile's url and your network."
            if on_this_machine(self.root):
                cure = "Start it (ollama serve) or set CODEHAMR_URL; in a container the host is host.docker.internal."
            return f"No model server answers at {self.root} ({said}).\n{cure}"
        answered = f"The server answered {error.status}"
        what = "The connection broke" if error.status == BROKEN else answered
        return f"{what}: {said}.\n{self.cure_for(error)}"

    def cure_for(self, error: ServerError) -> str:
        said = str(error).lower()
        if error.status in (401, 403):
            return f"Check the key of profile '{self.profile.name}' in config.yaml."
        if error.status == 402 or "insufficient_quota" in error.body:
            return "The account is out of credit. Add some, or lower max_tokens."
        if "model" in said and any(words in said for words in MODEL_MISSING):
            others = f" The server has {some(self.models, 5)}." if self.models else ""
            return f"Fetch it (ollama pull {self.profile.model}) or choose another with --model or /model.{others}"
        if "does not support tools" in error.body or "No endpoints found" in error.body:
            return "Choose another model, one that can call tools."
        if error.status in (404, 405, 501):
            return NO_ENDPOINT
        return "Look at the server's log, then try again."


# ==== 14 Call repair ====
# Pure. Turns whatever the model sent into calls that fit the schemas, or names its slip.

ALIASES = {
    "command": word_set("cmd script"),
    "path": word_set("file filepath filename"),
    "content": word_set("contents text filetext"),
    "old_string": word_set("old oldstr oldstring oldtext search"),
    "new_string": word_set("new newstr newstring newtext replace replacement"),
    "offset": word_set("start startline"),
}
MEANINGFUL_STRAYS = word_set("append mode cwd workdir")  # to ignore one is to do something else
HARMLESS_VALUES = (None, False, "", ".", "w", "write", "overwrite")
CALL_START = r"(?m)(?<!`)<(?:tool_call>|function=)|^[ \t]*(?:\[\s*)?\{(?=\s*\"(?:name|arguments)\")"
XML_CALL = r"(?s)<function=(\w+)>(.*?)</function>(?=(?:\s|</?tool_call>)*(?:\Z|<function=))"
TOOL_NAME = "(?:bash|read_file|write_file|edit_file)"
MARKUP = rf"""(?xm)
      (?: <[|｜]?[\w:]{{0,20}} (?:tool|function|call|invoke)(?!tip) | \[TOOL_ )   # <tool_call>
      (?:(?![a-z]+\ [a-z]+\ )[^`]){{0,80}}? (?<![a-z_/]) {TOOL_NAME}\b   # with the name soon after
    | <{TOOL_NAME}[\s>]   # a made-up tag
    | (?: ^[ \t]* | [\[\]>:(] ) {TOOL_NAME} (?: \(\s*(?:["']|\w+\s*=) | \[ARGS\] | \{{ )   # bash("ls")
    | (?: (?<![\w-])to= | ^Action:\  ) (?:functions\.)? {TOOL_NAME}\b   # harmony, ReAct
    | "arguments": \s* \{{ \s* "(?:command|path)":   # under a made-up name
    | ["'](?:name|tool|function)["']: \s* ["'](?:functions\.)? {TOOL_NAME}["'] \s* [,}}]"""
ANNOUNCEMENT = r"""(?ix) \b(let\ me | let's | I'll | I\ will | I('m|\ am)(\ now)?\ going\ to | I(\ now)?\ need\ to)
    \b(?!\ (not|never|be|leave|stop|wait|know)\b)"""
OFFERS = (
    "if you",
    "once you",
    "when you",
    "ever you",
    "unless you",
    "until you",
    "you'd like",
    "you to",
)


class ToolCall(NamedTuple):
    item: Json  # as it enters the history: always a JSON object, under an id of its own
    arguments: Json
    error: str


def value_for(key: str, given: Json) -> Any:
    """Under its name or an alias. None if there is no value, and a list if there are several."""
    names = {key, *ALIASES.get(key, ())}
    values = [value for name, value in given.items() if name.lower().replace("_", "") in names]
    values = [value for value in ([given[key]] if key in given else values) if value is not None]
    return values if any(value != values[0] for value in values) else next(iter(values), None)


def unwrapped(arguments: Any) -> Json:
    for _ in range(3):  # encoded twice, or wrapped
        if isinstance(arguments, str):
            arguments = parse_json(arguments or "{}")
        else:
            arguments = pick(dict, arguments).get("arguments", arguments)
    if not isinstance(arguments, dict):
        raise Failure(
            f"The arguments were cut off or are not a JSON object, so nothing was done. {SMALLER}"
        )
    return arguments


def fit_arguments(name: str, raw: Any) -> Json:
    if name not in PARAMETERS:
        raise Failure(f"There is no such tool. The tools are {', '.join(PARAMETERS)}.")
    given = unwrapped(raw)
    keys = PARAMETERS[name]["properties"]
    required = PARAMETERS[name]["required"]
    usage = f"{name} takes {', '.join(key if key in required else f'[{key}]' for key in keys)}."
    arguments: Json = {}
    for key in keys:
        value = value_for(key, given)
        if key in required:
            if type(value) not in (str, int, float):
                raise Failure(usage)
            arguments[key] = str(value)
        elif number := re.fullmatch(r"\s*(-?\d{1,15})(\.\d*)?s?\s*", str(value)):
            arguments[key] = int(number[1])
        elif value:
            raise Failure(usage)
    if any(given.get(key) not in HARMLESS_VALUES for key in MEANINGFUL_STRAYS):
        raise Failure(usage)
    return arguments


def repair_call(item: Json, taken_ids: set[str]) -> ToolCall:
    name = pick(str, item, "name").removeprefix("functions.").partition("<")[0].strip()
    name = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64] or "unnamed"
    call_id = pick(str, item, "call_id")
    if not call_id or call_id in taken_ids:
        call_id = f"call_{os.urandom(8).hex()}"
    taken_ids.add(call_id)
    arguments: Json = {}
    error = ""
    try:
        arguments = fit_arguments(name, item.get("arguments"))
    except Failure as failure:
        error = str(failure)
    text = json.dumps(arguments, ensure_ascii=False)
    with contextlib.suppress(ValueError, RecursionError):
        raw = pick(str, item, "arguments")
        if json.loads(raw) == arguments and text.encode():  # which a lone surrogate prevents
            text = raw  # the model's own spelling is what the server has cached
    repaired = {"type": "function_call", "call_id": call_id, "name": name, "arguments": text}
    return ToolCall(repaired, arguments, error)


def xml_arguments(body: str) -> Json | None:
    """None if a value ends in a stray closing tag."""
    arguments = {}
    for field in re.split(
        r"(?:^|</parameter>)\s*<parameter=", body.rstrip().removesuffix("</parameter>")
    )[1:]:
        key, _, value = field.partition(">")
        if value.rstrip().endswith(("\n</parameter>", f"\n</{key}>")):
            return None
        arguments[key] = value.removeprefix("\n").removesuffix("\n")
    return arguments


def printed_calls(text: str) -> list[Json]:
    """The calls that `text` consists of, in Qwen's XML or in JSON; none if it holds anything else."""
    found: list[Any] = []
    while text := re.sub(r"^(?:\s|</?tool_call>)+", "", text):
        xml = re.match(XML_CALL, text)
        if xml and "<function=" not in xml[2]:  # or it ran on into another call
            found.append({"name": xml[1], "arguments": xml_arguments(xml[2])})
            text = text[xml.end() :]
            continue
        try:
            value, end = JSON_READER.raw_decode(text)
        except (ValueError, RecursionError):
            return []
        found += value if isinstance(value, list) else [value]
        text = text[end:]
    for call in found:
        if pick(str, call, "name") not in PARAMETERS or not {"arguments", "parameters"} & set(call):
            return []
        call.setdefault("arguments", call.get("parameters"))
    return found


def in_fence(text: str, at: int) -> bool:
    return any(f"\n{text[:at]}".count(mark) % 2 for mark in ("```", "\n~~~"))


def is_quoted(text: str, at: int) -> bool:
    """In a fence, a block quote, an indented block or inline code."""
    lead = text[text.rfind("\n", 0, at) + 1 : at + 4]
    in_span = lead[:-4].count("`") % 2 == 1
    in_block = lead.startswith(("    ", "\t")) or lead.lstrip().startswith(">")
    return in_fence(text, at) or in_span or in_block


def split_printed_calls(text: str) -> tuple[str, list[Json]]:
    """A reply's words, and the calls at its very end."""
    for found in itertools.islice(re.finditer(CALL_START, text), 50):
        if not is_quoted(text, found.start()) and (calls := printed_calls(text[found.start() :])):
            return text[: found.start()].rstrip(), calls
    return text, []


def without_thoughts(text: str) -> str:
    """A server with no reasoning parser leaves them in the text. Some templates open the tag."""
    thoughts, end, rest = text.partition("</think>")
    ends_a_line = end and (thoughts.endswith("\n") or rest.startswith("\n"))
    opened_before = ends_a_line and "<think>" not in thoughts and not in_fence(text, len(thoughts))
    return rest.lstrip() if opened_before or text.lstrip().startswith("<think>") else text


def without_repetition(text: str) -> str:
    """Cuts a reply that ran in circles where its last words first stood."""
    shape = text.translate(str.maketrans("123456789", "0" * 9))  # list numbers may go on rising
    ending = shape[-60:]
    return text[: shape.find(ending) + len(ending)] if shape.count(ending) > 4 else text


def announces_an_action(text: str) -> bool:
    """Whether the last sentence says what the model will do next. An offer is an answer."""
    text = text.rstrip().replace("’", "'")
    words, _, fenced = text.removesuffix("```").rpartition("```")
    if fenced.startswith(("bash", "sh")):  # a command that it shows in place of running it
        text = words.rstrip()
    last = text[-1000:].lower()
    for ending in (". ", "! ", "? ", "\n"):
        last = last.rpartition(ending)[2]
    is_offer = (
        last.endswith("?") or last.startswith("if ") or any(words in last for words in OFFERS)
    )
    return bool(re.search(ANNOUNCEMENT, last)) and not is_offer


class Said(NamedTuple):
    """What a response comes to."""

    items: list[Json]  # for the history
    words: str
    calls: list[ToolCall]
    cut: bool
    thought: bool
    printed: bool  # whether its calls came as text


def understood(response: Response, taken_ids: set[str]) -> Said:
    text = "".join(response.deltas)
    if response.cut:
        text = without_repetition(text)
    sent = response.of("function_call")
    if not sent:
        text, sent = split_printed_calls(text)
    if response.cut and sent:  # the server may have closed the call where it was cut
        sent[-1]["arguments"] = None
    calls = [repair_call(item, taken_ids) for item in sent]
    spoken = message("assistant", text)
    for item in response.of("message"):
        spoken |= {"phase": item["phase"]} if item.get("phase") else {}
    items = ([spoken] if text.strip() else []) + [call.item for call in calls]
    if calls or (items and not response.cut):
        items = response.of("reasoning") + items
    thought = any(
        (response.streamed[Stream.REASONING], response.of("reasoning"), "<think>" in text)
    )
    printed = bool(calls) and not response.of("function_call")
    return Said(items, without_thoughts(text), calls, response.cut, thought, printed)


class Slip(NamedTuple):
    """A reply that is neither a call nor an answer, or a call that the server could not parse."""

    habit: str  # completes "the model kept"
    note: str  # for the model
    hint: str = ""  # for the user
    tries: int = 4  # how often in a row it is sent back before the turn stops
    stands: bool = False  # whether it then counts as an answer after all


PARSER_HINT = "Check the server's tool parser and chat template."
USE_TOOLS = (
    "Nothing ran: you wrote a call as text. Make a real tool call, or answer in plain words."
)
UNPARSABLE = Slip(
    "writing calls that the server cannot parse",
    f"The server could not parse your call. {SMALLER}",
    PARSER_HINT,
)
OVERTHOUGHT = Slip(
    "thinking until the output cap",
    "Your thinking used up the output cap and is lost. Think very briefly, then make the next call.",
    "Raise max_tokens, or lower the reasoning effort under extra.",
    tries=2,
)
CUT_OFF = Slip(
    "sending cut-off replies",
    f"Your reply was cut off. Go on, briefly. If it was a call: {SMALLER}",
    "Raise max_tokens.",
)
CUT_CALL = CUT_OFF._replace(note=f"Your call was cut off, so nothing ran. {SMALLER}")
EMPTY = Slip(
    "sending empty replies",
    "Your reply was empty. Call one of the four tools, or give your final answer.",
)
PRINTED_CALL = Slip("printing calls as text", USE_TOOLS, PARSER_HINT)
QUOTED_CALL = Slip("quoting a call without making it", USE_TOOLS, tries=1, stands=True)
ANNOUNCED = Slip(
    "announcing a step without taking it",
    "You said what you would do, but made no call. Make the call now, or give your final answer.",
    tries=1,
    stands=True,
)


def slip_in(said: Said) -> Slip | None:
    """For a reply with no call."""
    if said.words.strip() in ("", NO_REPLY):  # a small model copies that from the history
        if said.cut:
            return OVERTHOUGHT if said.thought else CUT_OFF
        return EMPTY
    marks = [found.start() for found in itertools.islice(re.finditer(MARKUP, said.words), 50)]
    if not all(is_quoted(said.words, at) for at in marks):
        return CUT_CALL if said.cut else PRINTED_CALL
    if said.cut:
        return CUT_OFF
    if marks:
        return QUOTED_CALL
    return ANNOUNCED if announces_an_action(said.words) else None


# ==== 15 File texts ====
# Reads files and works out their new text. Tolerant in finding, exact in writing.

MAX_EDIT_BYTES = 32 * MIB  # an edit holds the file in memory several times over
LOOKALIKES = str.maketrans("‘’“”–—‑\xa0", "''\"\"--- ")
STAND_IN = r"""(?x) \[key\ hidden\ by\ codehamr\] | \[…\ (?:[\d,]+\ (?:more\ )?bytes|dropped)\ [a-z …]+\]
    | \[more:\ call\ read_file\ with\ offset=\d+\]"""  # the marks for text that was left out


def require_text(path: Path) -> None:
    if not stat.S_ISREG(path.stat().st_mode):
        raise Failure(f"{path.name} is a folder or a special file, not a text file.")
    with path.open("rb") as file:
        if b"\0" in file.read(8192):
            raise Failure(
                f"{path.name} is a binary or UTF-16 file of {path.stat().st_size:,} bytes. Use bash for it."
            )


def nearest_path(file: Path, project: Path) -> str:
    """The project file that a slightly wrong path probably means, or ""."""
    import difflib

    found = project
    for part in file.relative_to(project).parts:
        names = {name.lower(): name for name in os.listdir(found)} if found.is_dir() else {}
        close = difflib.get_close_matches(part.lower().replace(" ", ""), names, 1, 0.75)
        if not close or (found / names[close[0]]).is_symlink():
            return ""
        found /= names[close[0]]
    return found.relative_to(project).as_posix()


def lines_from(path: Path, first: int, longest: int) -> Iterator[str]:
    """In constant memory, however long the file and its lines are."""
    with path.open("rb") as file:
        skip = first - 1
        while skip and (block := file.read(MIB // 4)):
            count = block.count(b"\n")
            if count >= skip:
                file.seek(-len(block.split(b"\n", skip)[-1]), os.SEEK_CUR)
            skip -= min(count, skip)
        while piece := file.readline(longest):
            text = piece.decode("utf-8-sig", "replace").rstrip("\r\n")
            more = 0
            while piece and not piece.endswith(b"\n"):
                piece = file.readline(MIB)
                more += len(piece.rstrip(b"\r\n"))
            yield text + (f"[… {more:,} more bytes in this line]" if more else "")


def page_of(file: Path, room: int, offset: int = 1, limit: int = 0) -> str:
    """At most `room` characters of a file or a folder's listing."""
    first = max(offset, 1)
    if file.is_dir():
        names = sorted(
            entry.name + ("/" if os.path.isdir(entry) else "") for entry in os.scandir(file)
        )
        lines = iter(names[first - 1 :])
    else:
        require_text(file)
        numbered = enumerate(lines_from(file, first, room // 2), first)
        lines = (f"{number}\t{line}" for number, line in numbered)
    page: list[str] = []
    for line in lines:
        room -= len(line) + 1
        if page and (room < 0 or len(page) == limit):
            page.append(f"[more: call read_file with offset={first + len(page)}]")
            break
        page.append(line)
    return "\n".join(page) or ("[empty]" if first == 1 else f"[it ends before line {first}]")


def current_text(path: Path) -> str | None:
    """Bytes that are not UTF-8 survive the round trip."""
    if not path.exists():
        return None
    require_text(path)
    if path.stat().st_size > MAX_EDIT_BYTES:
        raise Failure(
            f"{path.name} is over the limit of {MAX_EDIT_BYTES // MIB} MiB for edits. Use bash for it."
        )
    if not os.access(path, os.W_OK):
        raise Failure(f"{path.name} is read-only.")
    return path.read_bytes().decode(errors="surrogateescape")


def with_endings_of(original: str, text: str) -> str:
    is_crlf = original.count("\r\n") * 2 > original.count("\n")
    return text.replace("\r\n", "\n").replace("\n", "\r\n") if is_crlf else text


def only_place(text: str, piece: str) -> int:
    """Where `piece` is in `text`, or -1. Two places are an error."""
    first = text.find(piece)
    second = text.find(piece, first + 1)
    if second >= 0:
        lines = " and ".join(str(text.count("\n", 0, at) + 1) for at in (first, second))
        raise Failure(
            f"old_string matches more than once (lines {lines}). Include more of the lines around it."
        )
    return first


def indent_of(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]


def indent_mapping(quoted: list[str], actual: list[str], fresh: list[str]) -> dict[str, str]:
    """The file's indentation for each one that the model used. An unclear mapping is a miss."""
    pairs = {
        (indent_of(said), indent_of(real)) for said, real in zip(quoted, actual) if said.strip()
    }
    mapping = dict(pairs)
    shifts = {len(real.expandtabs(4)) - len(said.expandtabs(4)) for said, real in pairs}
    uses_tabs = "\t" in "".join(mapping.values())
    is_clear = len(mapping) == len(pairs)
    for indent in {indent_of(line) for line in fresh if line.strip()} - mapping.keys():
        width = len(indent.expandtabs(4)) + min(shifts)
        is_clear &= len(shifts) == 1 and width >= 0
        mapping[indent] = "\t" * (width // 4) + " " * (width % 4) if uses_tabs else " " * width
    if not is_clear:
        raise Failure(
            "old_string is indented unlike the file. Read the lines and quote them exactly."
        )
    return mapping


def straightened(text: str, quoted: str, actual: str) -> str:
    """Lookalike punctuation that the model put into its quote is a slip in its new text too."""
    slips = {ord(mark) for mark in set(quoted) - set(actual)}
    return text.translate({mark: plain for mark, plain in LOOKALIKES.items() if mark in slips})


def rewritten(quoted: list[str], actual: list[str], wanted: list[str], ending: str) -> list[str]:
    """The lines that replace `actual`. Those that the model kept stay byte for byte."""
    import difflib

    fresh = straightened("\n".join(wanted), "".join(quoted), "".join(actual)).split("\n")
    mapping = indent_mapping(quoted, actual, fresh)
    fresh = [
        mapping[indent_of(line)] + line.lstrip(" \t") if line.strip() else line for line in fresh
    ]
    result = []
    for change, start, end, new_start, new_end in difflib.SequenceMatcher(
        None, quoted, wanted
    ).get_opcodes():
        if change == "equal":
            result += actual[start:end]
        else:
            result += [line + ending for line in fresh[new_start:new_end]]
    return result


def replace_lines(text: str, old: str, new: str) -> str | None:
    """Matches whole lines, blind to indentation, trailing space and lookalike punctuation."""

    def bare(lines: str) -> str:
        return "\n" + "\n".join(map(str.strip, lines.translate(LOOKALIKES).split("\n"))) + "\n"

    if old.endswith("\n"):
        old = old[:-1]
        new = new.removesuffix("\n")
    haystack = bare(text)
    at = only_place(haystack, bare(old)) if old.strip() else -1
    if at < 0:
        return None
    lines = text.split("\n")
    quoted = old.split("\n")
    wanted = new.split("\n") if new else []
    first = haystack.count("\n", 0, at)
    actual = lines[first : first + len(quoted)]
    later = [(said, real) for said, real in zip(quoted[1:], actual[1:]) if said.strip()]
    rest_is_exact = later and all(indent_of(said) == indent_of(real) for said, real in later)
    if rest_is_exact and not indent_of(old):
        for side in filter(None, (quoted, wanted)):  # the quote began after the indentation
            side[0] = indent_of(actual[0]) + side[0]
    ending = "\r" if lines[min(first, len(lines) - 2)].endswith("\r") else ""
    last_ending = "\r" if actual[-1].endswith("\r") else ""
    actual[-1] = actual[-1].removesuffix("\r") + ending
    result = rewritten(quoted, actual, wanted, ending)
    if result:
        result[-1] = result[-1].removesuffix("\r") + last_ending
    return "\n".join(lines[:first] + result + lines[first + len(quoted) :])


def replace_piece(text: str, old: str, new: str, table: dict[int, int] | None = None) -> str | None:
    piece = with_endings_of(text, old)
    haystack = text.translate(table) if table else text
    at = only_place(haystack, piece.translate(table or {}))
    if at < 0:
        return None
    end = at + len(piece)
    lead = text[text.rfind("\n", 0, at) + 1 : at]
    if lead.isspace():  # the quote begins inside the indentation
        is_one_shallow_line = old[0] in " \t" and "\n" not in old.strip()
        if is_one_shallow_line and (shifted := replace_lines(text, old, new)):
            return shifted
        first, *later = old.split("\n")
        if new.partition("\n")[0] in set(later) - {first}:  # that line goes, with its indentation
            at -= len(lead)
    return text[:at] + with_endings_of(text, straightened(new, old, text[at:end])) + text[end:]


def replace_numbered(text: str, old: str, new: str) -> str | None:
    """Line numbers were copied from a listing. Only whole lines match, as digits may be content."""
    mark = re.match(r" *\d+(\t|→|[:|] ?)", old)
    if not mark:
        return None
    number = re.compile(rf"(?m)^ *\d+({re.escape(mark[1])}|$)")
    if all(map(number.match, old.splitlines())) and not number.match(new):
        return replace_lines(text, number.sub("", old), new)
    return replace_lines(text, number.sub("", old), number.sub("", new))


def nearest_lines(text: str, old: str) -> str:
    import difflib

    def likeness(number: int) -> float:
        return difflib.SequenceMatcher(
            None, probe.strip()[:200], lines[number].strip()[:200]
        ).ratio()

    lines = text.split("\n")
    quoted = old.split("\n")
    probe = max(quoted, key=lambda line: len(line.strip()))
    shared = [0] * len(lines)
    for word in sorted(set(re.findall(r"\w+", probe)), key=len)[-8:]:
        shared = [count + (word in line) for count, line in zip(shared, lines)]
    likely = sorted(range(len(lines)), key=shared.__getitem__, reverse=True)[:100]
    first = max(max(likely, key=likeness) - min(quoted.index(probe), 10) - 1, 0)
    shown = enumerate(lines[first : first + min(len(quoted), 20) + 2], first + 1)
    return "\n".join(f"{number}\t{line.rstrip()[:200]}" for number, line in shown)


def edited(text: str, old: str, new: str) -> str:
    if not old and text:
        raise Failure("old_string is empty. Quote the text to replace, or use write_file.")
    old = old.replace("\r\n", "\n").removeprefix("\ufeff")
    new = new.replace("\r\n", "\n").removeprefix("\ufeff")
    replace_loosely = functools.partial(replace_piece, table=LOOKALIKES)
    for replace in (replace_piece, replace_lines, replace_loosely, replace_numbered):
        result = replace(text, old, new)
        if result == text:
            raise Failure("That edit would change nothing.")
        if result is not None:
            return result
    raise Failure(
        f"old_string is not in the file. The nearest lines are:\n{nearest_lines(text, old)}"
    )


def refuse_stand_ins(text: str, before: str = "") -> None:
    """A model that copies a mark of the program's would write it over what it stands for."""
    for mark in set(re.findall(STAND_IN, text)):
        if text.count(mark) > before.count(mark):
            raise Failure(
                f"{mark} stands for text that you cannot see. Use edit_file on the lines around it."
            )


def oddity_of(content: str) -> str:
    lines = content.strip("\n").split("\n")
    numbers = [line.lstrip(" ").partition("\t")[0] for line in lines]
    if len(lines) == 1 and content.count("\\n") > 2:
        return "It is one line full of literal \\n. If you meant line breaks, write real ones."
    if "\t" in content and len(lines) > 1 and numbers == [str(n + 1) for n in range(len(lines))]:
        return (
            "Every line starts with its number, as in a listing. If that is a slip, leave them out."
        )
    return ""


def planned_text(before: str | None, arguments: Json) -> str:
    """What a write or an edit makes of a file. Its byte order mark and line endings stay."""
    text = (before or "").removeprefix("\ufeff")
    mark = "\ufeff" if before and before != text else ""
    if "content" in arguments:
        after = with_endings_of(text, arguments["content"].removeprefix(mark))
        if text.strip() and oddity_of(after) and not oddity_of(text):
            raise Failure(f"Nothing was written. {oddity_of(after)}")
    else:
        after = edited(text, arguments["old_string"], arguments["new_string"])
    refuse_stand_ins(after, text)
    if after.count("\ufffd") > text.count("\ufffd") and re.search("[\udc80-\udcff]", text):
        raise Failure(
            "\ufffd stands for bytes that are not UTF-8. Use edit_file on the text around them."
        )
    return mark + after


def bare_lines(text: str) -> set[str]:
    return {line.strip("\ufeff \t\r") for line in text.translate(CONTROLS).split("\n")} - {""}


def unseen_lines(before: str, after: str, seen: list[str]) -> set[str]:
    """The lines that a rewrite drops and that stand in no text that the model has seen."""
    unseen = bare_lines(before) - bare_lines(after)
    for text in reversed(seen):
        if not unseen:
            break
        unseen -= bare_lines(text)
        unseen -= bare_lines(re.sub(r"(?m)^(?: *\d+\t|(?:[^\s:]+:)?\d+[:-]|[+-])", "", text))
    return unseen


def lines_alike(one: list[str], other: list[str]) -> int:
    return sum(itertools.takewhile(bool, map(str.__eq__, one, other)))


def diff_groups(
    old: list[str], new: list[str]
) -> Iterable[Sequence[tuple[str, int, int, int, int]]]:
    """difflib's groups. What is too long for it is split at a line that both sides hold once."""
    import difflib

    if len(old) * len(new) < 4_000_000:
        return difflib.SequenceMatcher(None, old, new).get_grouped_opcodes(2)
    counts = collections.Counter(old)
    once = {line for line, count in collections.Counter(new).items() if count == counts[line] == 1}
    anchors = [
        at for at, line in enumerate(old) if line in once and len(old) / 8 < at < len(old) * 7 / 8
    ]
    if not anchors:
        return [] if old == new else [[("replace", 0, len(old), 0, len(new))]]
    cut = anchors[len(anchors) // 2]
    new_cut = new.index(old[cut])
    later = diff_groups(old[cut:], new[new_cut:])
    moved = [
        [(tag, a + cut, b + cut, c + new_cut, d + new_cut) for tag, a, b, c, d in group]
        for group in later
    ]
    return [*diff_groups(old[:cut], new[:new_cut]), *moved]


def numbered_diff(before: str, after: str) -> list[str]:
    """Rows of sign, line number and text."""
    old = before.removesuffix("\n").split("\n") if before else []
    new = after.removesuffix("\n").split("\n") if after else []
    if old and new and before.endswith("\n") != after.endswith("\n"):
        (new if before.endswith("\n") else old)[-1] += " [no line break at the end]"
    start = max(lines_alike(old, new) - 2, 0)
    same_end = max(lines_alike(old[start:][::-1], new[start:][::-1]) - 2, 0)
    old = old[start : len(old) - same_end]
    new = new[start : len(new) - same_end]
    rows = []
    for change, first, last, new_first, new_last in itertools.chain(*diff_groups(old, new)):
        if change != "equal":
            rows += [f"-{start + n + 1:>4} {old[n]}" for n in range(first, last)]
        sign = " " if change == "equal" else "+"
        rows += [f"{sign}{start + n + 1:>4} {new[n]}" for n in range(new_first, new_last)]
    return [row.removesuffix("\r") for row in rows]


def added_and_removed(rows: list[str]) -> tuple[int, int]:
    signs = collections.Counter(row[0] for row in rows)
    return signs["+"], signs["-"]


# ==== 16 Project files ====
# The one view of the files, for receipts and for undo. It keeps what git could not restore.

CACHES = word_set(""".git .codehamr .cache .venv venv .tox .nox __pycache__ .pytest_cache target
    .mypy_cache .ruff_cache .hypothesis node_modules .next .gradle .DS_Store .coverage""")
CACHE_ENDINGS = (".pyc", ".egg-info", ".swp", ".log", ".codehamr-tmp")
CLOCK_SLACK = 20_000_000  # nanoseconds that the time of a file may lag behind the clock
MAX_KEPT_FILE_BYTES = 64 * MIB
MAX_KEPT_BYTES = 256 * MIB  # in one scan
MAX_KEPT_FILES = 10_000  # in one scan
SMALL_PROJECT_FILES = 2000  # up to here, every file is compared with git's copy byte for byte
SMALL_PROJECT_BYTES = 32 * MIB

# Any write changes a stamp. It is a plain tuple because there may be millions.
Stamp = tuple[int, int, int, int, int]
MODE, SIZE, MODIFIED, CHANGED, INODE = range(5)
stamp_of = operator.attrgetter("st_mode", "st_size", "st_mtime_ns", "st_ctime_ns", "st_ino")


class Version(NamedTuple):
    """What a file holds. A missing file's version is None."""

    digest: str  # for a file that was not read, its stamp
    mode: int

    def was_read(self) -> bool:
        return self.digest.isalnum()


UNREAD = Version("", 0)  # past the limits, and not as git has it


class Change(NamedTuple):
    name: str  # relative to the watcher's root
    before: Version | None
    after: Version | None


def alike(one: Version | None, other: Version | None) -> bool:
    """The same content, kind and permission to execute, which is all that git would see."""
    if not one or not other:
        return one == other
    telling = stat.S_IFLNK | stat.S_IXUSR
    return one.digest == other.digest and one.mode & telling == other.mode & telling


def walk(folder: Path) -> Iterator[str]:
    """The files under a folder that has no git. In a home folder, hidden ones belong to programs."""
    pending = [""]
    at_home = folder == home_folder()
    while pending:
        prefix = pending.pop()
        entries = {}
        with contextlib.suppress(OSError):
            entries = {entry.name: entry for entry in os.scandir(folder / prefix)}
        if prefix and entries.keys() & {"CACHEDIR.TAG", "pyvenv.cfg"}:
            continue
        for name, entry in entries.items():
            if name in CACHES or name.endswith(CACHE_ENDINGS):
                continue
            if not entry.is_dir(follow_symlinks=False):
                yield prefix + name
            elif prefix or not at_home or not name.startswith((".", "Library", "AppData")):
                pending.append(f"{prefix}{name}/")


def untracked_in(folder: Path) -> Callable[[], bytes | None]:
    patterns = [*CACHES, *(f"*{ending}" for ending in CACHE_ENDINGS)]
    return git(folder, "ls-files", "-oz", "--exclude-standard", *(f"-x{name}" for name in patterns))


def differing_in(folder: Path) -> Callable[[], bytes | None]:
    """The tracked files that may differ from git's copy."""
    return git(folder, "diff-files", "--name-only", "-z", "--ignore-submodules")


def outside(stamps: dict[str, Stamp], folders: tuple[str, ...]) -> dict[str, Stamp]:
    if not folders:
        return stamps
    return {name: stamp for name, stamp in stamps.items() if not name.startswith(folders)}


def submodule_names(folder: Path, name: str) -> list[str]:
    listings = (git(folder / name, "ls-files", "-z"), untracked_in(folder / name))
    return [f"{name.rstrip('/')}/{file}" for wait in listings for file in names_in(wait())]


def stamps_of(folder: Path, names: Iterable[str]) -> dict[str, Stamp]:
    """This loop is most of what a large project costs."""
    stamps: dict[str, Stamp] = {}
    links = []
    # Paths relative to an open folder are quicker, but Windows opens none.
    handle = None if sys.platform == "win32" else os.open(folder, os.O_RDONLY)
    base = os.path.join(folder, "") if handle is None else ""
    for name in names:
        try:
            stamp = stamps[name] = stamp_of(os.lstat(base + name, dir_fd=handle))
        except OSError:
            continue
        if stat.S_ISREG(stamp[MODE]):
            continue
        if stat.S_ISLNK(stamp[MODE]):
            links += [f"{name}/"] if os.path.isdir(folder / name) else []
            continue
        del stamps[name]
        if os.path.exists(folder / name / ".git"):
            stamps |= stamps_of(folder, submodule_names(folder, name))
    if handle is not None:
        os.close(handle)
    return outside(stamps, tuple(links))  # a folder that became a link no longer holds its files


def within_limits(names: Iterable[str], stamps: dict[str, Stamp]) -> list[str]:
    """Those that one scan may read and keep, the most recently modified first."""
    fitting = [name for name in names if stamps[name][SIZE] <= MAX_KEPT_FILE_BYTES]
    fitting = sorted(fitting, key=lambda name: -stamps[name][MODIFIED])[:MAX_KEPT_FILES]
    totals = itertools.accumulate(stamps[name][SIZE] for name in fitting)
    return [name for name, total in zip(fitting, totals) if total <= MAX_KEPT_BYTES]


def content_of(path: str, mode: int) -> bytes:
    if stat.S_ISLNK(mode):
        return os.fsencode(os.readlink(path))
    with open(path, "rb", buffering=0) as file:
        return file.read()


def blobs(root: Path, digests: list[str]) -> Iterator[bytes | None]:
    """The contents that git holds under these names."""
    output = git(root, "cat-file", "--batch", feed="\n".join(digests).encode() + b"\n")() or b""
    at = 0
    while at < len(output):
        start = output.index(b"\n", at) + 1
        size = output[at:start].split()[-1]
        at = start + int(size) + 1 if size.isdigit() else start
        yield output[start : at - 1] if size.isdigit() else None


class Watcher:
    """Each scan returns what changed since the one before, and has kept both sides of it.

    Every file has a stamp. It also has an entry in `versions`, unless it is untouched since the
    first scan and either as git has it, so that `recall` can fetch it later, or past the limits.
    """

    def __init__(self, places: Places, store: Store, emit: Emit) -> None:
        self.places = places
        self.store = store
        self.emit = emit
        self.stamps: dict[str, Stamp] = {}
        self.versions: dict[str, Version] = {}  # of the files that have been read
        self.index = b""  # git's listing at the first scan, which stands in for the other files
        self.tracked: list[str] = []
        self.written: set[str] = set()  # by the file tools, which makes even an ignored file count
        self.young: set[str] = set()  # so new that another write could leave the stamp as it is
        self.doubted: set[str] | None = None  # in a large repository, what git cannot vouch for
        self.index_stamp: dict[str, Stamp] = {}
        self.scanned_at = 0

    @functools.cached_property
    def root(self) -> Path:
        """The repository, unless it ignores the project."""
        project = self.places.project
        is_ignored = (
            self.places.root != project and git(project, "check-ignore", "-q", ".")() is not None
        )
        return project if is_ignored else self.places.root

    @functools.cached_property
    def indexed(self) -> dict[str, str]:
        """The digests of the files that git tracked at the first scan."""
        rows = (row.partition("\t") for row in names_in(self.index))
        return {name: head.split()[2] for head, _, name in rows}

    def name_of(self, file: Path) -> str | None:
        return file.relative_to(self.root).as_posix() if file.is_relative_to(self.root) else None

    def shown(self, names: Iterable[str]) -> list[str]:
        if self.places.root == self.places.project:
            return list(names)
        paths = (os.path.relpath(self.root / name, self.places.project) for name in names)
        return [Path(path).as_posix() for path in paths]

    def has_git(self) -> bool:
        return self.root != home_folder() and os.path.exists(self.root / ".git")

    def listing(self) -> Iterator[str]:
        self.tracked = []
        if self.has_git():
            untracked = untracked_in(self.root)  # this is slow, so it runs meanwhile
            tracked = git(self.root, "ls-files", "-z")()
            self.tracked = names_in(tracked)
            yield from self.tracked
            yield from names_in(untracked())
            if tracked is not None:
                return
            if not self.scanned_at:
                cure = f"If another user owns it, run: git config --global --add safe.directory {self.root}"
                fact = "git is missing or refuses this repository, so .gitignore is not read."
                self.emit(Notice(f"{fact} {cure}"))
        yield from walk(self.root)

    def current_stamps(self) -> dict[str, Stamp]:
        own = self.name_of(self.places.user_folder)
        return outside(stamps_of(self.root, self.listing()), (f"{own}/",) if own else ())

    def unlisted_stamps(self, stamps: dict[str, Stamp]) -> dict[str, Stamp]:
        """A known file that is no longer listed may only be ignored now."""
        fresh = {name.lower() for name in stamps.keys() - self.stamps.keys()}
        unlisted = self.stamps.keys() - stamps.keys()
        names = [name for name in unlisted if name.lower() not in fresh]  # macOS ignores case
        links = (
            [name for name, stamp in stamps.items() if stat.S_ISLNK(stamp[MODE])] if names else []
        )
        return stamps_of(self.root, names + links)

    def scan(self) -> list[Change]:
        began = time.time_ns()
        index_stamp = stamps_of(self.root, [".git/index"])
        if not self.scanned_at:
            changes = self.first_scan()
        elif self.doubted is not None and index_stamp and index_stamp == self.index_stamp:
            changes = self.quick_scan(self.doubted)
        else:
            changes = self.rescan()
        self.scanned_at = began
        self.index_stamp = index_stamp
        return changes

    def first_scan(self) -> list[Change]:
        """Reads and keeps the files that git could not restore."""
        changes = self.scan_files(list(self.stamps))  # those that the file tools have met
        listings = []
        if self.has_git():
            listings = [git(self.root, "ls-files", "-svz"), differing_in(self.root)]
        stamps = self.current_stamps()
        stamps |= self.stamps  # the file tools may have met ignored ones
        index, differing = [wait() for wait in listings] or [None, None]
        self.index = index or b""
        unsure = stamps.keys() - self.stamps.keys()
        is_small = len(stamps) <= SMALL_PROJECT_FILES
        is_small = is_small and sum(stamp[SIZE] for stamp in stamps.values()) <= SMALL_PROJECT_BYTES
        if differing is not None and not is_small:
            # A tag other than H marks a file that git was told not to look at.
            skipped = re.findall(rb"\0[^H][^\t]*\t([^\0]*)", b"\0" + self.index)
            doubted = {*names_in(differing), *map(os.fsdecode, skipped)}
            unsure = unsure.difference(self.tracked) | (unsure & doubted)
            self.doubted = None if b" 160000 " in self.index else unsure  # that is a submodule
        self.stamps = stamps
        self.versions |= dict.fromkeys(unsure.intersection(self.tracked), UNREAD)
        self.versions |= self.read(unsure, stamps, self.indexed if is_small else {})
        return changes

    def rescan(self) -> list[Change]:
        tracked = self.tracked
        stamps = self.current_stamps()
        suspects = set(self.young)
        if stamps != self.stamps:
            stamps |= self.unlisted_stamps(stamps)
            suspects.update(
                name for name, stamp in stamps.items() if self.stamps.get(name) != stamp
            )
            suspects.update(self.stamps.keys() - stamps.keys())
            if tracked != self.tracked or self.ignores_differently(suspects):
                self.adopt_unveiled(suspects, stamps)
        return self.compare(suspects, stamps)

    def quick_scan(self, doubted: set[str]) -> list[Change]:
        """While its index stays as it is, git finds the other files that changed three times as fast."""
        listings = (differing_in(self.root), untracked_in(self.root))
        differing, untracked = [wait() for wait in listings]
        if differing is None or untracked is None:
            return self.rescan()
        names = doubted.union(self.versions, names_in(differing + untracked))
        stamps = stamps_of(self.root, names)
        suspects = {
            name for name in names.union(stamps) if stamps.get(name) != self.stamps.get(name)
        }
        if any(stat.S_ISLNK(stamps[name][MODE]) for name in suspects & stamps.keys()):
            return self.rescan()  # git passes over the files behind a link that loops
        if self.ignores_differently(suspects):
            self.adopt_unveiled(suspects, stamps)
        return self.compare(suspects | self.young, stamps)

    def ignores_differently(self, suspects: set[str]) -> bool:
        exclude = self.root / ".git/info/exclude"
        is_new = (
            os.path.isfile(exclude) and exclude.stat().st_ctime_ns > self.scanned_at - CLOCK_SLACK
        )
        return is_new or any(name.endswith(".gitignore") for name in suspects)

    def adopt_unveiled(self, suspects: set[str], stamps: dict[str, Stamp]) -> None:
        """A file that is no longer ignored was there before, so undo must not remove it."""
        moved = {self.stamps[name][INODE] for name in suspects & self.stamps.keys()}
        listed = [name for name in suspects if name in stamps and name not in self.stamps]
        old = [name for name in listed if stamps[name][CHANGED] < self.scanned_at - CLOCK_SLACK]
        self.compare({name for name in old if stamps[name][INODE] not in moved}, stamps)

    def doubt_unkept(self) -> None:
        """The next scan reads again what the store lacks, because it was full or has been pruned."""
        read = [name for name, version in self.versions.items() if version.was_read()]
        lacking = [name for name in read if not self.store.has(self.versions[name].digest)]
        self.young.update(name for name in lacking if not self.is_in_git(name))

    def scan_files(self, names: list[str]) -> list[Change]:
        return self.compare(set(names), stamps_of(self.root, names))

    def scan_before_writing(self, name: str) -> list[Change]:
        is_known = name in self.stamps
        self.written.add(name)
        stamps = stamps_of(self.root, [name])
        if name not in self.versions and stamps.get(name) == self.stamps.get(name):
            self.versions |= self.read(stamps, stamps, {})  # more exact than git's copy
        changes = self.compare({name}, stamps)
        return changes if is_known else []

    def compare(self, names: set[str], stamps: dict[str, Stamp]) -> list[Change]:
        known = names & self.stamps.keys()
        self.recall([name for name in known if self.stamps[name] != stamps.get(name)])
        before = {name: self.version(name) for name in names}
        self.young -= names
        versions = self.read(names & stamps.keys(), stamps, {})
        for name in names:
            if name not in versions and stamps.get(name) == self.stamps.get(name):
                continue  # it is untouched, and was past this scan's limits
            self.versions.pop(name, None)
            self.stamps.pop(name, None)
            if name in stamps:
                self.stamps[name] = stamps[name]
                self.versions[name] = versions.get(name, UNREAD)
        changes = (Change(name, before[name], self.version(name)) for name in sorted(names))
        return [change for change in changes if change.before != change.after]

    def version(self, name: str) -> Version | None:
        """As of the last scan."""
        if name not in self.stamps:
            return None
        by_stamp = Version(f"stamp {hash(self.stamps[name])}", self.stamps[name][MODE])
        return by_stamp if self.versions.get(name, UNREAD) == UNREAD else self.versions[name]

    def read(
        self, names: Iterable[str], stamps: dict[str, Stamp], in_git: dict[str, str]
    ) -> dict[str, Version]:
        versions = {}
        recently = time.time_ns() - 2_000_000_000
        for name in within_limits(names, stamps):
            with contextlib.suppress(OSError):
                data = content_of(os.path.join(self.root, name), stamps[name][MODE])
                versions[name] = Version(digest_of(data), stamps[name][MODE])
                if versions[name].digest != in_git.get(name):
                    self.store.keep(versions[name].digest, data)
                if stamps[name][CHANGED] > recently:
                    self.young.add(name)
        return versions

    def is_in_git(self, name: str) -> bool:
        if name in self.written or name not in self.indexed:
            return False
        return name not in self.versions or self.versions[name].digest == self.indexed[name]

    def recall(self, names: list[str]) -> None:
        """Keeps what these files held, where only git has it. Its size shows whether git's copy is
        the same, or needs the CRLF that git took out."""
        names = within_limits(filter(self.is_in_git, names), self.stamps)
        if not names:
            return
        for name, blob in zip(names, blobs(self.root, [self.indexed[name] for name in names])):
            for data in () if blob is None else (blob, blob.replace(b"\n", b"\r\n")):
                if len(data) == self.stamps[name][SIZE]:
                    self.versions[name] = Version(digest_of(data), self.stamps[name][MODE])
                    self.store.keep(self.versions[name].digest, data)

    def text(self, version: Version | None) -> str | None:
        """None if it is binary or was not kept."""
        data = self.store.content(version.digest) if version else b""
        return None if data is None or b"\0" in data[:8192] else data.decode(errors="replace")

    def diff(self, change: Change) -> list[str] | None:
        before = self.text(change.before)
        after = self.text(change.after)
        return None if before is None or after is None else numbered_diff(before, after)

    def frozen(self) -> bytes:
        """What a later process needs to see what a command did, if this one is killed."""
        versions = {name: tuple(version) for name, version in self.versions.items()}
        return marshal.dumps((self.stamps, versions, self.index, self.scanned_at), 2)

    def changes_since(self, frozen: bytes) -> list[Change]:
        earlier = Watcher(self.places, self.store, ignore)
        earlier.stamps, versions, earlier.index, earlier.scanned_at = marshal.loads(frozen)
        earlier.versions = {name: Version(*version) for name, version in versions.items()}
        return earlier.scan()


# ==== 17 Undo ====
# Writes down what each turn's tools change, as it happens, and takes it back on request.

UNKNOWN = Version("unknown", 0)  # a kill left open whether a command or the user made this version


class Journal:
    """One turn's changes, in memory and in the store."""

    def __init__(self, name: str, store: Store) -> None:
        self.name = name
        self.store = store
        self.changes: dict[str, Change] = {}
        self.displaced: dict[str, Version] = {}  # from before the turn, where the user saved since
        self.branch: str | None = None
        self.has_begun = False
        self.running = False  # a command has started, and what it did is not yet written down
        self.settled = False  # the turn was not cut short, or a later one checked its changes
        for record in json_lines(store.turns / name):
            with contextlib.suppress(*DAMAGE):
                self.apply(pick(dict, record))

    def apply(self, record: Json) -> None:
        self.has_begun = True
        self.branch = record.get("branch", self.branch)
        self.running = record.get("running", self.running)
        self.settled = record.get("settled", self.settled)
        for name, before, after in record.get("changes", ()):
            earlier = self.changes.get(name)
            if earlier and earlier.before and list(earlier.before) != list(before or ()):
                self.displaced.setdefault(name, earlier.before)
            self.changes[name] = Change(
                name, before and Version(*before), after and Version(*after)
            )
            if before == after:
                del self.changes[name]

    def record(self, **record: Any) -> None:
        self.store.log(self.name, record)
        self.apply(record)

    def since_start(self, change: Change) -> Change:
        """From the turn's start, or from what the user saved in between, which undo must not drop."""
        earlier = self.changes.get(change.name)
        if earlier and earlier.after == change.before:
            return change._replace(before=earlier.before)
        return change

    def add(self, changes: list[Change]) -> None:
        self.record(changes=[self.since_start(change) for change in changes], running=False)


class Undone(NamedTuple):
    restored: list[str]
    left: list[str]  # each with the reason
    aside: Path  # holds what was replaced, and the earlier versions of what was left


class History:
    """The turns of one session that changed files."""

    def __init__(self, session_id: str, watcher: Watcher) -> None:
        self.session_id = session_id
        self.watcher = watcher
        self.store = watcher.store
        self.journals = self.stored(f"{session_id}.*.jsonl")
        self.current = Journal("none", self.store)
        self.has_frozen = False

    def stored(self, pattern: str) -> list[Journal]:
        return [Journal(path.name, self.store) for path in sorted(self.store.turns.glob(pattern))]

    def branch(self) -> str | None:
        output = (
            git(self.watcher.root, "branch", "--show-current")() if self.watcher.has_git() else None
        )
        return None if output is None else os.fsdecode(output).strip()

    def begin_turn(self) -> None:
        self.recover()
        self.current = Journal(f"{self.session_id}.{time.time_ns()}.jsonl", self.store)
        self.has_frozen = False

    def open(self) -> Journal:
        """A turn that only looks never gets here, and costs nothing."""
        if not self.current.has_begun:
            self.journals.append(self.current)
            self.current.record(branch=self.branch())
        return self.current

    def before_command(self, user_changed_files: bool) -> None:
        if user_changed_files or not self.has_frozen:
            self.store.save(f"{self.current.name}.view", self.watcher.frozen())
            self.has_frozen = True
        self.open().record(running=True)

    def before_write(self, change: Change) -> None:
        """Only on disk, in case of a kill. What really happened is added afterwards."""
        self.store.log(self.current.name, {"changes": [self.open().since_start(change)]})

    def end_turn(self, cut_short: bool, verified: bool) -> None:
        for journal in self.journals:
            if not journal.settled and (verified or (journal is self.current and not cut_short)):
                journal.record(settled=True)
        if self.current.has_begun:
            self.tidy(self.current)
            self.store.prune()

    def tidy(self, journal: Journal) -> None:
        if not journal.running:
            self.store.forget(f"{journal.name}.view")
            if not journal.changes:
                self.store.forget(journal.name)
                self.journals.remove(journal)

    def recover(self) -> None:
        """Finds what a command did that the program did not live to see. Only a missing file is sure."""
        for journal in [journal for journal in self.journals if journal.running]:
            found = []
            with contextlib.suppress(OSError, EOFError, *DAMAGE):
                frozen = (self.store.turns / f"{journal.name}.view").read_bytes()
                found = self.watcher.changes_since(frozen)
            changes = []
            for name, before, after in found:
                earlier = journal.changes.get(name, Change(name, before, before))
                if after != earlier.after:
                    changes.append(Change(name, earlier.before, after and UNKNOWN))
            journal.record(changes=changes, running=False)
            self.tidy(journal)

    def unchecked(self) -> list[Change]:
        """What turns that were cut short have changed, and is still there."""
        befores: dict[str, Version | None] = {}
        for journal in self.journals:
            if journal.settled or journal is self.current:
                continue
            for name, before, after in journal.changes.values():
                if before or after != UNKNOWN:  # a file that is new since a kill may be the user's
                    befores.setdefault(name, before)
        now = self.versions_now(list(befores))
        changes = [Change(name, before, now.get(name)) for name, before in befores.items()]
        return [change for change in changes if not alike(change.before, change.after)]

    def versions_now(self, names: list[str]) -> dict[str, Version | None]:
        """Seen through a watcher of its own, so that the turn's still notices every change. A
        file behind a linked folder counts as missing."""
        watcher = Watcher(self.watcher.places, self.store, ignore)
        folders = {name: (self.watcher.root / name).parent for name in names}
        names = [name for name in names if resolved(folders[name]) == folders[name]]
        return {change.name: change.after for change in watcher.scan_files(names)} if names else {}

    def latest(self) -> Journal:
        if not self.journals:  # a command may have removed the session's file just before a kill
            sessions = " ".join(
                path.name for path in self.watcher.places.private_files("sessions/*")
            )
            unfinished = [journal for journal in self.stored("*.jsonl") if journal.running]
            self.journals = [
                journal for journal in unfinished if journal.name.partition(".")[0] not in sessions
            ]
        self.recover()
        if not self.journals:
            raise Failure(
                f"No change by this session is left to show or undo. Changes are kept for {KEEP_DAYS} days."
            )
        return self.journals[-1]

    def undo(self) -> Undone:
        journal = self.latest()
        if journal.branch is not None and self.branch() not in (journal.branch, None):
            began_on = f"branch {journal.branch}" if journal.branch else "a detached HEAD"
            raise Failure(
                f"Nothing was undone: that turn began on {began_on}, and git is no longer there."
            )
        folder = f"undone/{journal.name.removesuffix('.jsonl')}"  # the same on a second try
        undone = Undone([], [], self.store.folder / folder)
        earlier = dict(journal.displaced)
        for change, obstacle in self.take_back(list(journal.changes.values()), folder):
            [shown] = self.watcher.shown([change.name])
            if not obstacle:
                undone.restored.append(shown)
                continue
            undone.left.append(f"{shown} ({obstacle})")
            if change.before:
                earlier.setdefault(change.name, change.before)
        for name, version in earlier.items():  # if this fails, the journal stays for another try
            if (data := self.store.content(version.digest)) is not None:
                self.store.set_aside(f"{folder}/earlier/{name}", data)
        journal.changes.clear()
        self.tidy(journal)
        return undone

    def take_back(self, changes: list[Change], folder: str) -> Iterator[tuple[Change, str]]:
        """Yields each change with the obstacle, if there was one. What the turn created goes first,
        because it may stand where something else must come back."""
        has_loss = any(
            old and not new and not self.store.has(old.digest) for _, old, new in changes
        )
        created = [change for change in changes if not change.before]
        for group in (created, [change for change in changes if change.before]):
            now = self.versions_now([change.name for change in group])
            for change in group:
                try:
                    yield change, self.restore(change, now.get(change.name), has_loss, folder)
                except OSError as error:
                    if error.errno in (errno.ENOSPC, errno.EDQUOT):
                        raise Failure(
                            f"Undo stopped, and nothing is lost: {cause(error)}. Make room and try again."
                        ) from None
                    yield change, cause(error)

    def restore(self, change: Change, now: Version | None, has_loss: bool, folder: str) -> str:
        name, before, after = change
        if now == before:
            return ""
        data = self.store.content(before.digest) if before else None
        if before and data is None:
            return "its earlier content could not be kept"
        if after == UNKNOWN:
            return "a command was cut short, so who changed it is unknown"
        if not alike(now, after):
            return "changed since"
        if now and (not now.was_read() or (has_loss and not before)):
            return "it may be the only copy of a file that could not be kept"
        mode = before.mode if before else 0
        if now and after and now.mode != after.mode:  # the user has changed it since
            mode = stat.S_IFMT(mode) | stat.S_IMODE(now.mode)
        self.store.put_back(self.watcher.root / name, data, mode, f"{folder}/replaced/{name}")
        return ""


# ==== 18 Command lines ====
# Pure. A generous guess at what a line's commands are, for receipts. Permission never uses it.

LOOKING = word_set("""echo printf cat ls tree head tail less grep egrep rg wc pwd cd true false :
    test [ [[ stat file du which type date export unset set read sleep wait kill pkill ps pgrep seq
    yes cut tr nl od diff cmp jq basename dirname realpath for exit fi done esac }""")
WRITING = word_set("""cp mv rm rmdir mkdir mktemp touch ln chmod chown tee dd truncate patch rsync
    tar wget unzip uniq source . eval trap apt apt-get brew gh pip pip3 conda venv black isort
    gofmt prettier""")
WRITES_IF = {
    "sed": r"\s(-\w*i|--in-place)|[\s/;\dg$]w ",
    "awk": r"inplace|system|print[^}]*[>|]",
    "sort": r"\s(-\w*o|--output)",
    "find": r"\s-(delete|exec|ok|fprint)",
    "git": r"--output|^git (?!(status|diff|log|show|grep|blame|ls-files)\b)",
}
PACKAGERS = word_set("npm pnpm yarn bun uv poetry cargo go gem bundle make ruff")
HOUSEKEEPING = word_set("i ci install add remove update sync init new get mod pip clean fmt format")
ONLY_ASKS = word_set("--version -V --help -h --fixtures --collect-only --co --no-run --list")
KEYWORDS = word_set("if then elif else while until do { !")
WRAPPERS = word_set("env time timeout nice nohup sudo exec command xargs npx")
SHELLS = word_set("sh bash zsh")
INTERPRETERS = word_set("python node deno bun tsx ruby perl php")
SCRIPT_OPTIONS = word_set("-c -e -p --eval -pe -pi -lc -")
TEST_WORDS = word_set("""test tests spec specs check checks pytest unittest runtests doctest vitest
    jest mocha tox nox rspec phpunit ctest prove""")
ONLY_BUILDS = word_set("""py_compile compileall tsc mypy ruff flake8 pylint pyright eslint shellcheck
    gcc build clippy vet test-compile --check""")

HERE_DOCUMENT = r"""(?sm)(?<!<)<<-? *\\?['"]?(\w+)['"]?([^\n]*)\n(.*?)(?:^\s*\1 *$|\Z)"""
QUOTED = r"""(?s:'[^']*'|"(?:[^"\\]|\\.)*")"""
NO_ASSERTION = rf"{QUOTED}|#.*|console\.assert|import assert|assert ?="  # only mentions
REQUIRES_ASSERT = r"assert(/strict)?.\)\.|\} ?= ?require\(.(node:)?assert"  # node, without the name
SUBSTITUTION = r"[$<>]\((?:[^()]|\([^()]*\))*\)|`[^`]*`"
# A comment or 2>&1, which are skipped; a word, perhaps after a redirection; or an operator.
TOKEN = rf"""(?xs) (?<![^\s;]) \#[^\n]* | \d?[<>]&[\d-]
    | (?P<redirect> [\d&]?[<>]{{1,3}}\|? (?!\() [ \t]* )?
      (?P<word> (?: {SUBSTITUTION} | {QUOTED} | [^\s'"\\;&|()<>] | \\. )+ )
    | (?P<joint> && | \|[|&]? | [;&()\n] )"""


class Kind(enum.Enum):
    LOOK = enum.auto()  # it writes nothing
    WRITE = enum.auto()  # it may write, and proves nothing
    CHECK = enum.auto()
    SCRIPT = enum.auto()  # an inline script that asserts
    OPAQUE = enum.auto()  # it holds a check whose status it need not pass on


NO_CHECKS = {Kind.LOOK, Kind.WRITE}


class Command(NamedTuple):
    joint: str  # the operators before it, such as "&&" or ");"
    text: str  # as written, less redirections
    words: list[str]  # the program and its arguments, less whatever only launches it
    kind: Kind


def family_of(program: str) -> str:
    return os.path.basename(program).rstrip("0123456789.") or program


def without_launchers(words: list[str]) -> list[str]:
    while words:
        if words[0] in KEYWORDS or (words[0].partition("=")[0].isidentifier() and "=" in words[0]):
            words = words[1:]
        elif words[:2] == ["command", "-v"]:
            return ["which", *words[2:]]
        elif words[0] in WRAPPERS:
            words = list(itertools.dropwhile(lambda word: word[:1] in "-{0123456789", words[1:]))
        elif words[:2] in (["uv", "run"], ["poetry", "run"]):
            words = words[2:]
        elif family_of(words[0]) == "python" and "-m" in words[:3]:
            words = words[words.index("-m") + 1 :]
        else:
            return [os.path.basename(words[0]) if words[0][:1] == "/" else words[0], *words[1:]]
    return [":"]


def names_a_test(words: list[str]) -> bool:
    pieces = {piece.lower() for piece in re.findall(r"[a-z]+|[A-Z][a-z]*", " ".join(words))}
    only_builds = ONLY_BUILDS.intersection(words[:2]) or words[:2] == ["cargo", "check"]
    only_builds = only_builds or "-DskipTests" in words
    return bool(pieces & TEST_WORDS) and (not only_builds or "test" in words[1:])


def kind_of_program(words: list[str]) -> Kind:
    program = words[0]
    if program in WRITES_IF:
        return Kind.WRITE if re.search(WRITES_IF[program], " ".join(words)) else Kind.LOOK
    if program in LOOKING or (program in ("source", ".") and words[-1].endswith("/activate")):
        return Kind.LOOK
    keeps_house = (
        program in PACKAGERS and HOUSEKEEPING.intersection(words[1:2]) and "test" not in words
    )
    is_check = not (program in WRITING or keeps_house or ONLY_ASKS.intersection(words))
    return Kind.CHECK if is_check else Kind.WRITE


def kind_of_line(line: str) -> Kind:
    """For a line inside a command, of which only one status comes out."""
    commands = commands_in(line)
    kinds = {command.kind for command in commands}
    if kinds <= NO_CHECKS:
        return Kind.WRITE if Kind.WRITE in kinds else Kind.LOOK
    is_chain = all(command.joint in ("", "&&") and command.text[:1] != "!" for command in commands)
    return Kind.CHECK if is_chain and Kind.OPAQUE not in kinds else Kind.OPAQUE


def inline_script(words: list[str], document: str) -> tuple[str, str] | None:
    """The shell or interpreter that is given a script in place of a file, and that script."""
    program = ""
    for at, word in enumerate(words):
        if program and word in SCRIPT_OPTIONS:
            return program, "".join(words[at + 1 : at + 2]) or document
        if family_of(word) in SHELLS | INTERPRETERS:
            program = family_of(word)
        elif names_a_test([word]) or (program and "." in word and word != "manage.py"):
            return None  # the options that follow are that program's own
    return (program, document) if program and (document or len(words) == 1) else None


def kind_of_check(words: list[str], document: str) -> Kind:
    program, script = inline_script(words, document) or ("", "")
    if not program:
        return Kind.CHECK
    if program in SHELLS:
        return kind_of_line(script)
    asserts = re.search(REQUIRES_ASSERT, script) or "assert" in re.sub(NO_ASSERTION, "", script)
    return Kind.SCRIPT if asserts else Kind.WRITE


def kind_of(written: list[str], words: list[str], document: str) -> Kind:
    if words[0] == "eval" and kind_of_line(" ".join(words[1:])) not in NO_CHECKS:
        return Kind.OPAQUE
    kind = kind_of_program(words)
    if kind is Kind.CHECK:
        return kind_of_check(words, document)
    substitutions = re.findall(SUBSTITUTION, " ".join(word for word in written if word[0] != "'"))
    inner = {kind_of_line(found.strip("$<>`")) for found in substitutions if found[:3] != "$(("}
    if inner - NO_CHECKS:
        return Kind.OPAQUE
    return Kind.WRITE if Kind.WRITE in inner else kind


def command_from(joint: str, tokens: list[re.Match[str]], documents: dict[str, str]) -> Command:
    written = [token["word"] for token in tokens if not token["redirect"]]
    targets = {token["word"] for token in tokens if ">" in (token["redirect"] or "")}
    document = "".join(documents.get(token["word"], "") for token in tokens)
    words = without_launchers(
        [re.sub(QUOTED, lambda quote: quote[0][1:-1], word) for word in written]
    )
    kind = kind_of(written, words, document)
    if kind is Kind.LOOK and targets - {"/dev/null"}:
        kind = Kind.WRITE
    return Command(joint, " ".join(written), words, kind)


def commands_in(line: str) -> list[Command]:
    documents: dict[str, str] = {}

    def set_apart(found: re.Match[str]) -> str:
        documents[f"\0{found.start()}"] = found[3]
        return f"<\0{found.start()}{found[2]}"

    line = re.sub(HERE_DOCUMENT, set_apart, line).replace("\\\n", " ")
    commands = []
    joint = ""
    tokens: list[re.Match[str]] = []
    for token in re.finditer(TOKEN, line + "\n"):
        if token["word"]:
            tokens.append(token)
        elif token["joint"] and tokens:
            commands.append(command_from(joint, tokens, documents))
            joint = token["joint"].replace("|&", "|")
            tokens = []
        elif token["joint"] != "\n":
            joint += token["joint"] or ""
    is_open = joint.strip(";\n")  # as after `check &` or `(check)`
    return [*commands, Command(joint, "", [":"], Kind.LOOK)] if is_open else commands


# ==== 19 Test summaries ====
# Pure. Reads a test runner's own count of what passed and failed.

# Lines that state their counts: pytest, cargo, jest and vitest, mocha, node, Maven.
COUNTING_LINE = r"""(?x) =*\ ? ((\d+\ [a-z ]+(,\ )?)+ | no\ tests\ ran) \ in\ [\d.]+\ ?s.*
    | test\ result:\ .* | Tests:?\ \ +(\d|no).* | \d+\ (passing(\ \(\w+\))?|failing|pending)
    | [#ℹ]\ (pass|fail|skipped|cancelled)\ +\d+ | (\[[A-Z]+\]\ )? Tests\ run:(?!.*Time\ elapsed).*"""
NO_TESTS = ("No tests found", "No test files found", "[INFO] No tests to run", "1..0")
COUNT_WORDS = {
    "passed": word_set("passed passing pass xpassed"),
    "failed": word_set("failed failing fail failures cancelled successes"),  # unexpected ones
    "errors": word_set("error errors"),
    "skipped": word_set("skipped pending ignored xfailed"),
    "total": word_set("run"),
}
# Lines that each stand for one test, or in Go's short form for one package. The first match counts.
GO_TESTS = {"passed": r"--- PASS: ", "failed": r"--- FAIL: ", "skipped": r"--- SKIP: "}
GO_PACKAGES = {"empty": r"(ok |\?  ) \t.*\[no test", "passed": r"ok  \t", "errors": r"FAIL\t"}
TAP_TESTS = {
    "skipped": r"(?i)(not )?ok \d.* # (skip|todo)",
    "passed": r"ok \d+\b",
    "failed": r"not ok \d+\b",
}
Counts = collections.Counter[str]


class Summary(NamedTuple):
    passed: int
    failed: int  # with errors, unless nothing else happened: then the run could not start
    skipped: int
    line: str


def counts_in(line: str) -> Counts:
    """Reads both `2 passed` and `Failures: 2`."""
    words = re.findall(r"[a-z]+|\d{1,9}", line.lower().replace("expected failures", "xfailed"))
    word_comes_first = line.startswith(("#", "ℹ", "OK", "FAILED")) or "Tests run:" in line
    counts = Counts()
    for word, number in zip(words, words[1:]) if word_comes_first else zip(words[1:], words):
        for name, spellings in COUNT_WORDS.items():
            counts[name] += int(number) if number.isdigit() and word in spellings else 0
    return counts


def stated_counts(lines: list[str]) -> Iterator[tuple[Counts, str]]:
    total = 0  # unittest gives it a line ahead of the rest
    for line in lines:
        ran = re.match(r"Ran (\d{1,9}) tests? in |Files=\d+, Tests=(\d{1,9}),", line)
        if line.startswith(NO_TESTS) or (ran and ran[1] == "0"):
            yield Counts(), line
        elif ran and ran[1]:
            total = int(ran[1])
        elif ran:  # prove
            failed = [
                row.rpartition("Failed: ")[2].strip(")") for row in lines if "(Wstat: " in row
            ]
            failures = sum(map(int, filter(str.isdecimal, failed)))
            yield Counts(total=int(ran[2]), failed=failures), line
        elif line.startswith("FAILED (") or (total and line.partition(" (")[0] == "OK"):
            ran_line = f"Ran {total} test{'s' * (total != 1)}: " if total else ""
            yield counts_in(line) + Counts(total=total), ran_line + line
            total = 0
        elif re.fullmatch(COUNTING_LINE, line):
            yield counts_in(line), line


def tallied(lines: list[str], patterns: dict[str, str]) -> list[tuple[Counts, str]]:
    found = []
    for line in lines:
        names = [name for name, pattern in patterns.items() if re.match(pattern, line)]
        if names:
            found.append((Counts(names[:1]), line))
    return found


def go_counts(lines: list[str]) -> list[tuple[Counts, str]]:
    """Without -v, go names only the tests that fail, and then each package."""
    tests = tallied(lines, GO_TESTS)
    is_verbose = any(line.startswith("=== RUN") for line in lines)
    packages = [] if is_verbose else tallied(lines, GO_PACKAGES)
    if "testing: warning: no tests to run" in lines:  # then a plain ok may follow
        packages = [(Counts(), "no tests to run")]
    return tests + [entry for entry in packages if not (tests and entry[0]["errors"])]


def summary_of(output: str) -> Summary | None:
    """The sum of all summaries in the output, since cargo and go print one for each target."""
    lines = [line.strip() for line in output.split("\n") if len(line) < 300]
    found = list(stated_counts(lines)) or go_counts(lines) or tallied(lines, TAP_TESTS)
    if not found:
        return None
    for counts, _ in found:
        others = counts["failed"] + counts["errors"] + counts["skipped"]
        counts["passed"] += max(counts["total"] - others, 0)
    total = sum((counts for counts, _ in found), Counts())
    failed = total["failed"] + total["errors"] if total["passed"] or total["failed"] else 0
    line = max(found[::-1], key=lambda entry: entry[0]["passed"])[1]
    return Summary(total["passed"], failed, total["skipped"], line.strip("= "))


# ==== 20 Checks ====
# Pure. Works out how a line's check ended, from the statuses that the shell left and the output.

VERBOSITY = ("-q", "-v", "-x", "--tb", "--verbos", "--no-header")
NO_RUNNER = ("Missing script:", "Error: no test specified", "No module named 'pytest'")


class Ending(enum.Enum):
    """The values are for the status line."""

    PASSED = ""
    FAILED = "failed"
    EMPTY = "passed no test"
    CUT = "failed or was cut short by head; use tail"
    UNKNOWN = "has an unknown result; run it last, with nothing around it"


class Check(NamedTuple):
    """Of a line's checks the last that failed, or else the last test run, or else the last."""

    command: Command
    keys: frozenset[str]  # the line's tests, in a form that stays the same when they are repeated
    ending: Ending
    summary: Summary | None
    is_test: bool
    is_missing: bool  # its command or module
    writes_before: bool  # whether other commands of the line may write
    writes_after: bool
    is_alone: bool  # nothing else in the line can have made a file


def pipelines_in(commands: list[Command]) -> list[range]:
    starts = [at for at, command in enumerate(commands) if command.joint != "|" or not at]
    return [range(start, end) for start, end in zip(starts, [*starts[1:], len(commands)])]


def echoed_status(later: list[Command], variable: str, output: str) -> int | None:
    """Reads the number that `check; echo $?` printed."""
    if not later or later[0].joint not in (";", "\n") or later[0].words[0] != "echo":
        return None
    lead, found, rest = " ".join(later[0].words[1:]).partition(variable)
    lines = output.rstrip().split("\n")[-1 if len(later) == 1 else 0 :]
    numbers = [
        line.removeprefix(lead).removesuffix(rest) for line in lines if line.startswith(lead)
    ]
    numbers = [number for number in numbers if number.isdecimal() and len(number) < 4]
    return int(numbers[0]) if found and len(numbers) == 1 else None


def may_be_bypassed(commands: list[Command], start: int) -> bool:
    """Whether the line can succeed although this pipeline failed or never ran."""
    earlier = " ".join(command.text for command in commands[:start])
    exits = re.search(r"\b(exit\b(?! [1-9])|^exec )", earlier)
    is_conditional = (
        KEYWORDS.intersection(commands[start].text.split()[:2]) or "||" in commands[start].joint
    )
    return bool(exits or is_conditional)


def reported_status(pipelines: list[range], at: int, ran: Ran) -> int | None:
    """For a command of the last pipeline. The shell reports on the last one that ran, which after
    a failure may be an earlier one."""
    sizes = [len(pipeline) for pipeline in pipelines]
    if sizes[-1] == 1:
        return ran.status
    has_run = ran.status == 0 or sizes.count(sizes[-1]) == 1
    is_this_one = has_run and len(ran.pipe_statuses) == sizes[-1]
    return ran.pipe_statuses[pipelines[-1].index(at)] if is_this_one else None


def status_of(commands: list[Command], at: int, ran: Ran) -> int | None:
    """A command's own status, if it can be known."""
    pipelines = pipelines_in(commands)
    pipeline = next(pipeline for pipeline in pipelines if at in pipeline)
    later = commands[pipeline.stop :]
    if ran.stopped:
        return ran.status or 1
    if commands[at].kind is Kind.OPAQUE or may_be_bypassed(commands, pipeline.start):
        return None
    if not later:
        return reported_status(pipelines, at, ran)
    if at != pipeline[-1]:
        return echoed_status(later, f"${{PIPESTATUS[{pipeline.index(at)}]}}", ran.output)
    if all(command.joint in ("&&", "|") for command in later):  # a chain that stops at a failure
        return None if ran.status else 0
    return echoed_status(later, "$?", ran.output)


def ending_of(status: int | None, summary: Summary | None, filters: list[str]) -> Ending:
    if summary and summary.failed:
        return Ending.FAILED
    if status is None:
        return Ending.UNKNOWN
    if status:
        return Ending.CUT if "head" in filters and not summary else Ending.FAILED
    return Ending.EMPTY if summary and not summary.passed else Ending.PASSED


def mistyped_names(command: Command, output: str) -> int:
    """unittest counts a name that it cannot find as a test with an error."""
    names = set(".".join(command.words).split("."))
    rows = [
        row for row in output.split("\n") if row.startswith(("AttributeError", "ModuleNotFound"))
    ]
    missing = [row.rstrip("'").rpartition("'")[2].rpartition(".")[2] for row in rows]
    return min(sum(name in names for name in missing), output.count("_FailedTest"))


def hides_lines(filter_command: Command, output: str) -> bool:
    program, *arguments = filter_command.words
    limits = [int(word.lstrip("-n")) for word in arguments if word.lstrip("-n").isdecimal()]
    if program in ("head", "tail"):
        return output.count("\n") >= min(limits, default=10)
    return program not in ("tee", "cat")


def may_hide_passes(pipeline: list[Command], summary: Summary, output: str) -> bool:
    """node counts them on a line of their own, and cargo and go for each target."""
    if not any(hides_lines(each, output) for each in pipeline[1:]):
        return False
    if summary.line.startswith(("#", "ℹ")):
        return " pass 0" not in output
    program, *arguments = pipeline[0].words
    operands = [
        word for before, word in zip(arguments, arguments[1:]) if not before.startswith("-")
    ]
    selects = "-run" in arguments or any(not word.startswith(("-", ".")) for word in operands)
    return program in ("cargo", "go") and not selects and "... ignored" not in output


def summary_for(pipeline: list[Command], line: str, output: str) -> Summary | None:
    """Not one that was echoed, nor an empty one that a filter may have made."""
    printed = [row for row in output.split("\n") if len(row) < 8 or row not in line]
    summary = summary_of("\n".join(printed))
    if not summary:
        return None
    if summary.passed + summary.failed == 0 and may_hide_passes(pipeline, summary, output):
        return None
    return summary._replace(failed=max(summary.failed - mistyped_names(pipeline[0], output), 0))


def identity_of(commands: list[Command], project: str) -> str:
    """For the last of the commands."""
    steps = [command.words[-1] for command in commands if command.words[0] == "cd"]
    program, *arguments = commands[-1].words
    essential = [word for word in arguments if not word.startswith(VERBOSITY)]
    return " ".join(
        [os.path.normpath(os.path.join(project, *steps)), family_of(program), *essential]
    )


def is_missing(command: Command, status: int | None, output: str) -> bool:
    texts = (
        *NO_RUNNER,
        f": No module named {command.words[0]}\n",
        f" {command.words[0]}: command not found",
    )
    return status == 127 or any(text in output for text in texts)


def is_test_run(command: Command, project: str) -> bool:
    words = [word.replace(project, "") for word in command.words]  # its folder may be named so
    return command.kind is not Kind.SCRIPT and names_a_test(words)


def checks_and_tests(commands: list[Command], project: str) -> tuple[list[int], list[int]]:
    checks = [at for at, command in enumerate(commands) if command.kind not in NO_CHECKS]
    return checks, [at for at in checks if is_test_run(commands[at], project)]


def may_write(commands: list[Command], project: str) -> bool:
    """A check that is no test may be a generator."""
    tests = checks_and_tests(commands, project)[1]
    return any(
        command.kind is not Kind.LOOK and at not in tests for at, command in enumerate(commands)
    )


def writes_after(commands: list[Command], at: int) -> bool:
    """A command in a check's own pipeline, such as tee, only saves its output."""
    later = itertools.dropwhile(lambda command: command.joint == "|", commands[at + 1 :])
    return any(command.kind is Kind.WRITE for command in later)


def shows_a_file(command: Command) -> bool:
    return command.kind is Kind.LOOK and command.words[0] == "cat" and len(command.words) > 1


def main_check(commands: list[Command], checks: list[int], tests: list[int], ran: Ran) -> int:
    failed = [at for at in checks[-10:] if not ran.stopped and status_of(commands, at, ran)]
    return (failed or tests or checks)[-1]


def check_in(line: str, ran: Ran, project: str) -> Check | None:
    commands = commands_in(line)
    checks, tests = checks_and_tests(commands, project)
    if not checks:
        return None
    main = main_check(commands, checks, tests, ran)
    pipeline = next(pipeline for pipeline in pipelines_in(commands) if main in pipeline)
    filters = [command.words[0] for command in commands[main + 1 : pipeline.stop]]
    status = status_of(commands, main, ran)
    may_be_old = not tests and any(map(shows_a_file, commands))  # such as a log
    summary = None if may_be_old else summary_for(commands[main : pipeline.stop], line, ran.output)
    return Check(
        command=commands[main],
        keys=frozenset(identity_of(commands[: at + 1], project) for at in tests or [main]),
        ending=ending_of(status, summary, filters),
        summary=summary,
        is_test=bool(tests or summary),
        is_missing=not summary and is_missing(commands[main], status, ran.output),
        writes_before=may_write(commands[: pipeline.start], project),
        writes_after=writes_after(commands, (tests or [main])[0]),
        is_alone=not may_write(commands[: pipeline.start] + commands[pipeline.stop :], project),
    )


def with_status_line(ran: Ran, check: Check | None) -> str:
    """A command's result. Its last line says at once if the call can be no receipt."""
    remark = ""
    obvious = Ending.FAILED if ran.status else Ending.PASSED
    if ran.stopped:
        remark = f": {ran.stopped.value}"
    elif check and check.ending not in (obvious, Ending.PASSED):
        remark = f", but `{brief(check.command.text, 60)}` {check.ending.value}"
    return f"{ran.output.rstrip()}\n[exit status {ran.status}{remark}]".lstrip("\n")


# ==== 21 Receipts ====
# Judges a final reply against the turn's own record of commands and files, by five rules.

MAX_REJECTIONS = 3
PROSE = (".md", ".rst", ".adoc")
PROSE_NAMES = word_set("license licence license-mit license-apache copying changelog changes")
SOURCE_ENDINGS = word_set("py js jsx mjs ts tsx rs go java kt c h cc cpp cs rb php pl sh swift")
BUILD_FOLDERS = word_set("dist build out coverage htmlcov")
TEST_PATH = r"""(?x) (^|/) ([Tt]ests?/|__tests__/|specs?/|test[_-]|conftest\.|tests?\.\w+$)
    | [._-](tests?|spec)\.[^/]*$ | [a-z]Tests?\.\w+$"""
# The label and its colon at the start of a line or a sentence, in any markdown; or as a heading.
LABEL = r"""(?imx) (?: ^(?:[^\w\n]|_)* | (?<=[.!:\u2010-\u2bff\ufe0f])\ +[*_`]* | \ \( )
    {} (?:\ \(\w+\))? [*_`]*[ \t]* (?: : (?:[*_]+(?=\s)|\*\*)? | (?<=\#\ Receipt)$ )"""
NOTHING = word_set("none n/a not")  # as in `Receipt: not needed`
GIVE_UP = "If no check can pass, end with a line `Unverified: <reason>`."

Files = dict[str, Optional[Version]]


def is_prose(name: str) -> bool:
    file = name.lower().rpartition("/")[2]
    return file.endswith(PROSE) or file.removesuffix(".txt") in PROSE_NAMES


def is_source(name: str) -> bool:
    return name.rpartition(".")[2] in SOURCE_ENDINGS and BUILD_FOLDERS.isdisjoint(name.split("/"))


def is_test_file(name: str) -> bool:
    return bool(re.search(TEST_PATH, name)) and not is_prose(name)


def labelled(label: str, reply: str) -> list[str]:
    """What follows each use of a label. In a fence, which may hold code, it needs its capital."""
    uses = list(re.finditer(LABEL.format(label), reply))[-1000:]  # a reply may run in circles
    ends = [use.end() for use in uses if label in use[0] or not in_fence(reply, use.start())]
    return [reply[end:] for end in ends[-20:]]


def says_nothing(text: str) -> bool:
    return "".join(text.lower().split()[:1]).strip("*_`().,") in NOTHING


def offers_in(reply: str) -> list[str]:
    return [offer for offer in labelled("Receipt", reply) if not says_nothing(offer)]


def excuse_in(reply: str) -> str | None:
    """The reason that the model gives up with. `Unverified: none` beside a receipt is none."""
    reasons = [
        rest.strip().partition("\n")[0].strip("*_` ") for rest in labelled("Unverified", reply)
    ]
    if not reasons or (offers_in(reply) and reasons[-1].lower().strip("().") in NOTHING):
        return None
    return brief(reasons[-1], 300)


def readings(offer: str, line: str) -> Iterator[list[str]]:
    """The ways to read what follows `Receipt:`, each as pieces that must all be in the output."""
    quote, _, rest = offer.strip().partition("\n")
    for text in (offer.strip(), rest.strip()):
        if text.startswith(("```", "~~~")):
            fenced = text[3:].partition(text[:3])[0].split("\n")
            rows = [row.strip() for row in fenced[1:] or fenced]
            yield [row for row in rows if row.strip(".…") and row[:2] != "$ " and row != line]
    if rest and (quote.startswith(("$ ", "- Command")) or quote.strip("`: ") in line):
        yield from readings(rest.strip().partition("\n")[0], line)  # the output, under it
    bare = quote.removeprefix("- ").removeprefix("Output: ").strip("*_`'\"“”‘’<> \t")
    spans = [span for mark in ("`", '"', "**") for span in quote.split(mark)[1:-1:2][::-1]]
    without_remark = bare.partition(" (")[0].rstrip(" ✅✓").rpartition(" → ")[2]
    for piece in (quote, bare, bare.rstrip(".)*_`'\"”’"), *spans[:20], without_remark):
        yield [piece.strip()]


def quoted_line(reading: list[str], output: str) -> str:
    """The line that holds the end of a quote. Under 8 characters, a quote must be a whole line."""
    if not all(piece in output for piece in reading):
        return ""
    lines = [line.strip() for line in reversed(output.split("\n"))]
    may_be_part = len("".join(reading)) >= 8
    found = ""
    for piece in reading:
        holding = (line for line in lines if piece == line or (may_be_part and piece in line))
        found = next(holding, "")
        if not found:
            return ""
    return found


class Run(NamedTuple):
    """A bash call in the ledger."""

    line: str
    output: str  # as the model saw it, with the status line
    check: Check | None
    saw: Files | None  # the changed files as the check met them; None if that is unknown

    @property
    def name(self) -> str:
        return self.check.command.text if self.check else ""

    @property
    def counts(self) -> Summary:
        return (self.check and self.check.summary) or Summary(0, 0, 0, "")

    def blames(self, scratch: Path) -> bool:
        """Whether its failures were those of a scratch test, which has been removed since."""
        rows = [row for row in self.output.split("\n") if not row.startswith("FAILED (")]
        failures = [row for row in rows if row.startswith(("FAILED ", "FAIL:", "ERROR"))]
        word = rf"(?<![\w-])({re.escape(scratch.name)}|{re.escape(scratch.stem)}\.[A-Z])"
        texts = failures or [self.name]
        return all(re.search(word, text) for text in texts)


class Outcome(NamedTuple):
    """How a final reply ends the turn. With `advice`, the model is sent back instead."""

    status: Status
    reason: str = ""
    advice: str = ""
    run: Run | None = None
    receipt: str = ""
    only_once: bool = False


def rejection(reason: str, advice: str, only_once: bool = False) -> Outcome:
    return Outcome(Status.UNVERIFIED, reason, advice, only_once=only_once)


class Ledger:
    """One turn's record."""

    def __init__(self, watcher: Watcher, byproducts: set[str]) -> None:
        self.watcher = watcher
        self.byproducts = byproducts  # untracked files that a test run created, in any turn
        self.first: Files = {}  # each file that changed, as it was before
        self.now: Files = {}
        self.by_tools: Files = {}  # as `first`, before a tool changed it
        self.runs: list[Run] = []
        self.writes_failed = 0
        self.writes_made = 0  # to files that existed
        self.was_denied = False

    def note(self, changes: list[Change], by_tool: bool) -> None:
        for name, before, after in changes:
            if name in self.byproducts and not after:
                continue
            self.byproducts.discard(name)
            self.first.setdefault(name, before)
            self.now[name] = after
            if by_tool:
                self.by_tools.setdefault(name, before)

    def own_output(self, check: Check | None, changes: list[Change]) -> list[Change]:
        """What the check itself wrote that git does not track, and that was nobody's source file."""
        if not check or not changes or check.command.kind is Kind.SCRIPT:
            return []
        if not check.is_alone:
            return [change for change in changes if change.name in self.byproducts]
        sources = {name for name, before, _ in changes if before and is_source(name)}
        theirs = self.watcher.written.union(self.watcher.tracked, sources - self.byproducts)
        return [change for change in changes if change.after and change.name not in theirs]

    def record(self, line: str, ran: Ran, check: Check | None, changes: list[Change]) -> Run:
        own = self.own_output(check, changes)
        if check and check.is_test:
            self.byproducts.update(change.name for change in own if not change.before)
        else:
            self.note(own, by_tool=True)
        files_before = dict(self.now)
        self.note(list(set(changes).difference(own)), by_tool=True)
        if not check or not check.writes_before:
            files: Files | None = files_before
        else:
            files = None if check.writes_after else dict(self.now)
        self.runs.append(Run(line, with_status_line(ran, check), check, files))
        return self.runs[-1]

    def has_failed_writes(self) -> bool:
        """A scratch file that was written makes up for no edit that failed."""
        return self.writes_failed > 0 and not self.writes_made

    def changed(self) -> list[Change]:
        changes = (
            Change(name, before, self.now[name]) for name, before in sorted(self.by_tools.items())
        )
        return [change for change in changes if not alike(change.before, change.after)]

    def differing(self, one: Files, other: Files) -> list[str]:
        one = self.first | one
        other = self.first | other
        return [name for name in one if not alike(one[name], other[name]) and not is_prose(name)]

    def was_scratch(self, name: str) -> bool:
        """This turn created it and removed it again, and no changed file mentions it."""
        if self.first[name] or self.now[name]:
            return False
        word = rf"\b{re.escape(Path(name).stem)}\b"
        code = [change.after for change in self.changed() if not is_prose(change.name)]
        return not any(re.search(word, self.watcher.text(version) or "") for version in code)

    def stale(self, saw: Files) -> list[str]:
        return [name for name in self.differing(saw, self.now) if not self.was_scratch(name)]

    def has_tests(self) -> bool:
        """Tests that can be run here. Rust keeps them inside its source files."""
        tried = [run.check for run in self.runs if run.check and run.check.is_test]
        if tried and all(check.is_missing for check in tried):
            return False
        folder = f"{self.watcher.name_of(self.watcher.places.project)}/".removeprefix("./")
        names = [
            name.removeprefix(folder) for name in self.watcher.stamps if name.startswith(folder)
        ]
        rust = [name for name in names if name.endswith(".rs")][:200]
        return any(map(is_test_file, names)) or any("#[test]" in self.peek(name) for name in rust)

    def peek(self, name: str) -> str:
        """The start of a file, named relative to the project."""
        path = self.watcher.places.project / name
        with contextlib.suppress(OSError, Failure):
            require_text(path)
            with path.open(errors="replace") as file:
                return file.read(MIB)
        return ""

    def red(self) -> list[Run]:
        """Test runs that counted failures on the final files, and have not passed since."""
        red: list[Run] = []
        for run in self.runs:
            if not run.check or run.saw is None or self.stale(run.saw):
                continue
            if run.counts.failed or run.check.ending is Ending.PASSED:
                red = [other for other in red if not repeats(run, other)]
            removed = [Path(name) for name in self.differing(run.saw, self.now)]
            if run.counts.failed and not any(map(run.blames, removed)):
                red.append(run)
        return red

    def failures(self, run: Run) -> tuple[int, int | None]:
        """How many tests fail, and how many did before the change, if that is known."""
        same = [other for other in self.runs if repeats(other, run) and other.counts.line]
        before = [
            other for other in same if other.saw is not None and not self.differing(other.saw, {})
        ]
        return run.counts.failed, before[-1].counts.failed if before else None

    def went_green(self, run: Run) -> bool:
        """The same command failed earlier, no test changed between, and no more are skipped."""
        for other in self.runs[: self.runs.index(run)]:
            if not (other.check and run.check and repeats(run, other)) or other.saw is None:
                continue
            between = self.differing(other.saw, run.saw or {})
            was_red = other.check.ending is Ending.FAILED and not other.check.is_missing
            same_tests = not any(map(is_test_file, between))
            if was_red and between and same_tests and not leaves_out(run.counts, other.counts):
                return True
        return False


def leaves_out(now: Summary, before: Summary) -> bool:
    """Whether failures went away by being skipped or deselected."""
    return now.skipped > before.skipped or (before.failed > 0 and 0 < now.passed <= before.passed)


def repeats(run: Run, earlier: Run) -> bool:
    return bool(run.check and earlier.check and earlier.check.keys <= run.check.keys)


def rule_quote(ledger: Ledger, offers: list[str]) -> Iterator[tuple[Run, str]]:
    """1. The calls that hold the quote, each with the line: checks first, then the newest."""
    for run in sorted(reversed(ledger.runs), key=lambda run: not run.check):
        every_reading = itertools.chain(*(readings(offer, run.line) for offer in offers[::-1]))
        found = (quoted_line(reading, run.output) for reading in every_reading)
        if line := next(filter(None, found), ""):
            yield run, line


def rule_check(ledger: Ledger, run: Run) -> Outcome | None:
    """2. It is a check, and in a project with tests, a test run or a script that asserts."""
    if not run.check:
        return rejection(
            "the quote is not from a check", "Looking or printing proves nothing. Run the tests."
        )
    if not run.check.is_test and run.check.command.kind is not Kind.SCRIPT and ledger.has_tests():
        return rejection(
            "this project has tests, and the quote is not from a test run", "Run its tests."
        )
    return None


def only_defines_tests(ledger: Ledger, run: Run) -> bool:
    """`python test_x.py` runs nothing if the file is written for pytest."""
    words = run.check.command.words if run.check else [""]
    if family_of(words[0]) != "python" or "\n" in run.output:
        return False
    code = ledger.peek(words[-1])
    return "def test_" in code and "__main__" not in code and "\ntest_" not in code


def rule_passed(ledger: Ledger, run: Run) -> Outcome | None:
    """3. It passed."""
    if only_defines_tests(ledger, run):
        return rejection(f"`{brief(run.name, 60)}` ran no test", "Run it with a test runner.")
    if run.check and run.check.ending is not Ending.PASSED:
        return rejection(
            f"`{brief(run.name, 60)}` {run.check.ending.value}", "Mend that and run it again."
        )
    return None


def rule_fresh(ledger: Ledger, run: Run) -> Outcome | None:
    """4. No project file differs from when the check began."""
    if run.saw is None:
        return rejection(
            "commands that write stand both before and after the check", "Run it by itself."
        )
    if stale := ledger.watcher.shown(ledger.stale(run.saw)):
        return rejection(
            f"{some(stale, 4)} changed after the check began", "Run it again, as your last action."
        )
    return None


def rule_red(ledger: Ledger, _: Run) -> Outcome | None:
    """5. No test is known to fail."""
    names = [f"`{brief(run.name, 60)}`" for run in ledger.red()]
    if names:
        return rejection(
            f"tests fail in {some(names, 2)}", "Make that same command pass.", only_once=True
        )
    return None


def evidence(run: Run, line: str) -> str:
    """The runner's summary, or else the quoted line unless the model had it echoed."""
    if run.counts.passed:
        return run.counts.line
    is_echoed = line in run.line and not (run.check and run.check.command.kind is Kind.SCRIPT)
    return run.output.rpartition("\n")[2] if is_echoed else line


def judge_receipt(ledger: Ledger, offers: list[str]) -> Outcome:
    objections = []
    for run, line in rule_quote(ledger, offers):
        rules = (rule_check, rule_passed, rule_fresh, rule_red)
        objection = next(filter(None, (rule(ledger, run) for rule in rules)), None)
        if not objection:
            return Outcome(Status.VERIFIED, run=run, receipt=evidence(run, line))
        objections.append(objection)
    if objections:
        return objections[0]
    advice = "End with `Receipt: <a line copied exactly from the tests' output>`."
    if not any(run.check for run in ledger.runs):
        advice = f"You have run no test. Call the bash tool now to run the tests. {advice}"
    if offers:
        return rejection("the quote is in no command output of this turn", advice)
    return rejection("files changed, and there is no receipt", advice)


def judge_pinned(ledger: Ledger, run: Run, ran: Ran) -> Outcome:
    """The user wrote this command, so its exit status speaks unless a failure shows."""
    shows_failure = run.check and run.check.ending in (Ending.FAILED, Ending.EMPTY)
    if ran.status or ran.stopped or shows_failure:
        return rejection("the pinned check did not pass", f"\n{run.output}\nFix that.")
    if run.check and run.saw is not None and (stale := ledger.watcher.shown(ledger.stale(run.saw))):
        return rejection(
            f"the pinned check changed {some(stale, 4)} while it ran", "Look at that change."
        )
    last_line = run.output.split("\n")[-2:][0].strip()  # before the status line, if there is one
    return Outcome(Status.VERIFIED, run=run, receipt=evidence(run, last_line))


def verdict_of(ledger: Ledger, outcome: Outcome, changed: list[Change]) -> Verdict:
    watcher = ledger.watcher
    diffs = map(watcher.diff, changed)
    red = ledger.red()
    return Verdict(
        status=outcome.status,
        reason=outcome.reason,
        check=outcome.run.name if outcome.run else "",
        receipt=outcome.receipt,
        red_green=bool(outcome.run and ledger.went_green(outcome.run)),
        changed=watcher.shown(change.name for change in changed),
        tests_changed=watcher.shown(
            name for name, before, _ in changed if before and is_test_file(name)
        ),
        still_red=[run.name for run in red],
        lines=[None if rows is None else added_and_removed(rows) for rows in diffs],
        failures=[ledger.failures(run) for run in red],
    )


# ==== 22 Sessions ====
# The conversation as steps, in memory and on disk. Whatever was saved loads again.

SESSION_FORMAT = 2
USER = "user"  # the author of a prompt; a reply's author is its model and server
PROGRAM = "codehamr"  # the author of a note
ITEM_TEXTS = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
    "reasoning": (),
}
INTERRUPTED = "[interrupted: this call may have run in part, or not at all]"
PROMPT_FOLLOWS = f"\n\n{NOTE}The user's prompt:\n"
STEERED = f"{NOTE}The user adds: "
BYTE_KINDS = bytes.maketrans(
    bytes([*range(48, 58), *range(65, 91), *range(97, 123)]), b"0" * 10 + b"A" * 26 + b"a" * 26
)


def texts(items: list[Json]) -> list[Any]:
    """What a chat template shows of the items."""
    keys = ("content", "summary", "arguments", "output")
    return [item[key] for item in items for key in keys if key in item]


def weigh(value: Any) -> float:
    """Tokens, guessed on the high side. Lower-case words are cheap. A digit is often a token of its
    own, and so is each broken-off run of letters in a hash."""
    kinds = json.dumps(value, ensure_ascii=False).encode(errors="replace").translate(BYTE_KINDS)
    cheap = kinds.count(b"a") + kinds.count(b" ")
    digits = kinds.count(b"0")
    breaks = kinds.count(b"a0") + kinds.count(b"aA")
    return cheap / 4.5 + digits + (len(kinds) - cheap - digits) / 2 + breaks


def result_item(call_id: str, output: str) -> Json:
    return {"type": "function_call_output", "call_id": call_id, "output": output}


class Step:
    """A prompt, a note, or a reply with its results."""

    def __init__(self, author: str, items: list[Json], steering: Iterable[str] = ()) -> None:
        self.author = author
        self.items: list[Json] = []
        self.steering = list(steering)  # what the user added to a prompt, until a shrink joins them
        self.unanswered: list[str] = []  # the ids of calls that have no result yet
        self.weight = 0.0
        for item in items:
            self.add(item)

    def add(self, item: Json) -> None:
        if not all(isinstance(item[key], str) for key in ITEM_TEXTS[item["type"]]):
            raise TypeError("a damaged item")
        if item["type"] == "function_call":
            self.unanswered.append(item["call_id"])
        elif item["type"] == "function_call_output":
            self.unanswered.remove(item["call_id"])
        self.items.append(item)
        self.weight += weigh(texts([item])) + 8  # the template wraps each item

    @property
    def role(self) -> str:
        """Of its last item: "user", "assistant", or "" for a step that made calls."""
        return pick(str, self.items[-1], "role") if self.items else ""

    def with_steering(self) -> Step:
        if not self.steering:
            return self
        text = f"\n\n{STEERED}".join([self.items[0]["content"], *self.steering])
        return Step(USER, [message("user", text)])

    def stubbed(self, longest: int) -> Step:
        """Long texts give way to their ends, where the results are. A second time changes nothing."""

        def stub(text: Any) -> Any:
            if not isinstance(text, str) or len(text) <= longest + 40:
                return text
            return f"{text[: longest // 3]} [… dropped to save room …] {text[-longest * 2 // 3 :]}"

        if self.author == USER:
            return self
        items = [dict(item) for item in without_reasoning(self.items)]
        for item in items:
            if "arguments" in item:
                arguments = pick(dict, parse_json(item["arguments"]))
                stubs = {key: stub(value) for key, value in arguments.items()}
                item["arguments"] = json.dumps(stubs, ensure_ascii=False)
            item.update({key: stub(item[key]) for key in ("output", "content") if key in item})
        return Step(self.author, items)


def weight_of(steps: list[Step]) -> float:
    return sum(step.weight for step in steps)


def latest_prompt(steps: list[Step]) -> Step:
    return [step for step in steps if step.author == USER][-1]


def wire_items(steps: list[Step], identity: str) -> list[Json]:
    """A request's input. Every call gets a result, reasoning goes back only to its author, and
    user and assistant take turns, as some templates demand."""
    items = []
    reply_is_due = False
    for step in steps:
        if step.role == "user" and reply_is_due:
            items.append(message("assistant", NO_REPLY))
        elif step.role != "user" and not reply_is_due:
            items.append(message("user", f"{NOTE}Go on."))
        items += step.items if step.author == identity else without_reasoning(step.items)
        items += [result_item(call_id, INTERRUPTED) for call_id in step.unanswered]
        reply_is_due = step.role != "assistant"
    return items


def snapshot(steps: list[Step]) -> Json:
    fields = [
        {"author": step.author, "items": step.items, "steering": step.steering} for step in steps
    ]
    return {"type": "steps", "steps": fields}


def typed_part(prompt: str) -> str:
    return prompt.rpartition(PROMPT_FOLLOWS)[2]


class Session:
    """Changes only through records. Each process writes a file of its own, even when it resumes."""

    def __init__(self, places: Places, instructions: str, emit: Emit) -> None:
        self.places = places
        self.emit = emit
        self.id = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"  # kept on resuming
        self.path: Path | None = None
        self.can_save = True
        self.instructions = instructions
        self.title = ""  # the first prompt
        self.steps: list[Step] = []
        self.asides: list[str] = []  # for the model, with the next prompt
        self.seen: list[str] = []  # every text that the model was shown, even if since dropped
        self.written: list[str] = []  # the lines that its writes and edits added
        self.totals: Json = {"input_tokens": 0, "output_tokens": 0, "cost": 0}
        self.scale = 1.0  # the server's tokens for each one that `weigh` guesses
        self.verdict: Json = {}  # of the last turn, if it got one

    def apply(self, record: Json) -> None:
        kind = record["type"]
        if kind == "session":
            self.instructions = str(record["instructions"])
            self.id = pick(str, record, "id") or self.id
            self.title = pick(str, record, "title")
        elif kind == "steps":
            self.steps = []
            for step in record["steps"]:
                self.apply_step(step)
        elif kind == "step":
            self.apply_step(record)
        elif kind in ("item", "note"):
            self.apply_result(record)
        elif kind == "steering":
            latest_prompt(self.steps).steering.append(str(record["text"]))
        elif kind in ("aside", "seen"):
            (self.asides if kind == "aside" else self.written).append(str(record["text"]))
        elif kind == "usage":
            self.totals = {key: total + record[key] for key, total in self.totals.items()}
            self.scale = float(record.get("scale", self.scale))
        elif kind == "verdict":
            self.verdict = record

    def apply_step(self, record: Json) -> None:
        step = Step(record["author"], record["items"], record.get("steering", ()))
        self.steps.append(step)
        self.seen += [text for text in texts(step.items) if isinstance(text, str)]
        if step.author == USER:
            self.title = self.title or brief(typed_part(step.items[0]["content"]), 200)
            self.asides = []
            self.verdict = {}

    def apply_result(self, record: Json) -> None:
        """A result, or a note at the end of the last one."""
        step = self.steps[-1]
        if record["type"] == "item":
            step.add(record["item"])
            self.seen.append(record["item"]["output"])
        else:
            step.items[-1] = step.items[-1] | {"output": step.items[-1]["output"] + record["text"]}
            step.weight += weigh(record["text"])

    def record(self, record: Json) -> None:
        if self.can_save:
            try:
                if not (self.path and self.path.exists()):  # `git clean` may have taken it
                    self.path = self.create()
                self.places.append(self.path, json.dumps(record))
            except OSError as error:
                self.can_save = False
                self.emit(Notice(f"This session is not being saved ({cause(error)})."))
        self.apply(record)

    def create(self) -> Path:
        head = {"type": "session", "format": SESSION_FORMAT, "id": self.id, "title": self.title}
        records = [head | {"instructions": self.instructions}, snapshot(self.steps)]
        records.append({"type": "usage", **self.totals, "scale": self.scale})
        records += [{"type": "aside", "text": text} for text in self.asides]
        records += [{"type": "seen", "text": text} for text in self.written]
        records += [self.verdict] if self.verdict else []
        path = self.places.private_folder / "sessions" / f"{self.id}.{time.time_ns()}.jsonl"
        self.places.save(path, hide("".join(json.dumps(record) + "\n" for record in records)))
        return path

    def add(self, author: str, items: list[Json]) -> None:
        if items:
            self.record({"type": "step", "author": author, "items": items})

    def tell_later(self, text: str) -> None:
        """By itself it starts no file, which --resume would take for the latest session."""
        aside = {"type": "aside", "text": NOTE + text}
        if self.steps:
            self.record(aside)
        else:
            self.apply(aside)

    def ends_in_result(self) -> bool:
        return not self.steps[-1].role and not self.steps[-1].unanswered

    def call_ids(self) -> set[str]:
        return {item["call_id"] for step in self.steps for item in step.items if "call_id" in item}


def session_files(places: Places) -> dict[str, Path]:
    """Each session's last file, newest first. A copy changes the times of files, but no name."""
    files: dict[str, Path] = {}
    paths = places.private_files("sessions/*.jsonl")
    for path in sorted(paths, key=lambda path: (len(path.name), path.name)):
        files[pick(str, next(json_lines(path), None), "id") or path.stem] = path
    return dict(sorted(files.items(), key=lambda entry: -entry[1].stat().st_mtime_ns))


def load_session(places: Places, session_id: str, emit: Emit) -> Session:
    """The most recent one, if no id is given."""
    files = session_files(places)
    if not files:
        raise Failure("This project has no session to resume. Leave out --resume to begin one.")
    session = Session(places, "", emit)
    session.id = session_id or next(iter(files))
    if session.id not in files:
        raise Failure(
            f"This project has no session {session.id}. Its latest are {some(list(files), 3)}."
        )
    path = files[session.id]
    head = next(json_lines(path), None)
    is_safe_name = session.id.replace("-", "").isalnum()  # it becomes part of file names
    if not 1 <= pick(int, head, "format") <= SESSION_FORMAT or not is_safe_name:
        raise Failure(
            f"{path} is damaged or was written by a newer codehamr. Update, or move the file away."
        )
    for record in json_lines(path):
        with contextlib.suppress(*DAMAGE):
            session.apply(record)  # a damaged record costs only itself
    session.steps = list(itertools.dropwhile(lambda step: step.author != USER, session.steps))
    return session


# ==== 23 Context ====
# Each request is the last one plus new items, so the server's cache holds, until one large shrink.

STUB_LENGTH = 120  # characters
# Shares of the budget, after a shrink:
WHOLE_SHARE = 1 / 20  # the newest steps, which stay as they are
STUB_SHARE = 1 / 8  # the stubs of older calls
ANSWER_SHARE = 1 / 12  # each earlier answer, which may be a plan
MOST_SHARE = 0.8  # all that is kept; past this, prompts go too, down to a half


def with_stubs(steps: list[Step], budget: float) -> list[Step]:
    """All but the newest steps become stubs. The very newest stays, as far as it fits."""
    totals = itertools.accumulate(step.weight for step in reversed(steps[:-1]))
    boundary = len(steps) - 1 - sum(total < budget * WHOLE_SHARE for total in totals)
    answer_length = int(budget * ANSWER_SHARE * 4)
    kept = [step.stubbed(answer_length if step.role else STUB_LENGTH) for step in steps[:boundary]]
    kept += steps[boundary:]
    room = budget - latest_prompt(steps).weight
    longest = int(budget * 4)
    while kept[-1].author != USER and kept[-1].weight > room:
        longest = longest * 2 // 3
        if longest < 40:
            return kept[:-1]
        kept[-1] = steps[-1].stubbed(longest)
    return kept


def shrunk(steps: list[Step], budget: float) -> list[Step]:
    """The server must read all that is kept again, so that is little. The current prompt stays."""
    kept = with_stubs([step.with_steering() for step in steps], budget)
    current = latest_prompt(kept)
    calls = [step for step in kept[:-1] if not step.role]
    answers = [step for step in kept[:-1] if step.role and step.author != USER]
    prompts = [step for step in kept[:-1] if step.author == USER and step is not current]
    pastes = [step for step in prompts if step.weight >= budget / 4]
    excess = weight_of(kept) - budget * MOST_SHARE
    if excess > weight_of(calls + answers):  # dropping a prompt costs the whole cache, so many go
        excess = weight_of(kept) - budget / 2
    excess = max(excess, weight_of(calls) - budget * STUB_SHARE)
    for step in dict.fromkeys(calls + answers + pastes + prompts):  # the order in which they go
        if excess > 0:
            kept.remove(step)
            excess -= step.weight
    return list(itertools.dropwhile(lambda step: step.author != USER, kept))


class Context:
    """One session in the window of one server."""

    def __init__(self, session: Session, server: Server, emit: Emit) -> None:
        self.session = session
        self.server = server
        self.emit = emit
        self.fields = {
            "instructions": session.instructions,
            "tools": TOOLS,
            "session_id": session.id,
        }
        self.harness = weigh([session.instructions, TOOLS])
        self.shrinks = 0
        self.has_hinted = False  # at the server's tool parser
        self.last_count = 0  # the server's count of the last request, if the next cannot be smaller

    @property
    def room(self) -> int:
        """Characters for one result: about an eighth of the window, and more of a tiny one."""
        window = self.server.window
        return min(max(window // 2, min(window, 4000)), 40_000)

    def budget(self, steps: list[Step]) -> float:
        """The weight that the steps may have beside the harness and a reply. The server has not
        counted the newest step yet, so that one gets no discount."""
        window = self.server.window
        scale = self.session.scale
        wished = min(self.server.profile.max_tokens, window / 2)
        reserve = max(min(window / 5, MAX_REPLY_TOKENS), window / 10, wished)
        room = (window - reserve) / scale - self.harness
        return room - min(weight_of(steps[-1:]), room * scale) * max(1 / scale - 1, 0)

    def fits(self, steps: list[Step]) -> bool:
        return weight_of(steps) <= self.budget(steps)

    def tokens(self, steps: list[Step]) -> int:
        return int(self.session.scale * (self.harness + weight_of(steps)))

    def show_gauge(self, used: int = 0) -> None:
        used = used or (self.tokens(self.session.steps) if self.session.steps else 0)
        window = self.server.window if self.server.surveyed or self.server.has_answered else 0
        self.emit(Gauge(self.server.profile.model, used, window, self.session.totals["cost"]))

    def require_room(self, prompt: Step) -> None:
        if not self.fits([prompt]):
            sizes = (
                f"about {self.tokens([prompt]):,} tokens, and the window of {self.server.window:,}"
            )
            is_servers = self.server.window < self.server.profile.window
            cure = RAISE_WINDOW if is_servers else "Or raise context_size."
            raise Failure(
                f"The prompt and instructions need {sizes} must also hold a reply.\nShorten them. {cure}"
            )

    def add_prompt(self, prompt: str) -> None:
        """With what happened since the last turn, as far as there is room."""
        self.require_room(Step(USER, [message("user", prompt)]))
        text = prompt
        for count in range(1, len(self.session.asides) + 1):
            longer = "\n".join(self.session.asides[-count:]) + PROMPT_FOLLOWS + prompt
            text = longer if self.fits([Step(USER, [message("user", longer)])]) else text
        self.session.add(USER, [message("user", text)])

    def shrink(self, reminder: str) -> None:
        self.require_room(latest_prompt(self.session.steps).with_steering())
        steps = shrunk(self.session.steps, self.budget(self.session.steps) - weigh(reminder))
        last = steps[-1].items[-1]
        if "output" in last:
            last["output"] = reminder + last["output"]
        elif reminder and steps[-1].author == USER:
            last["content"] = reminder.rstrip() + PROMPT_FOLLOWS + last["content"]
        self.session.record(snapshot(steps))
        self.shrinks += 1
        self.last_count = 0
        self.emit(Shrink(self.tokens(steps)))

    def warm(self) -> None:
        """Has the server read all that will come before the next prompt."""
        steps = list(self.session.steps) if self.fits(self.session.steps) else []
        steps.append(Step(USER, [message("user", "hi")]))
        self.server.touch(self.fields, wire_items(steps, self.server.identity))

    def request(self, reminder: Callable[[], str]) -> Response:
        """Sends what fits. If the server refuses it or silently cuts it, learns and sends less."""
        refused = None
        for _ in range(6):
            if not self.fits(self.session.steps):
                self.shrink(reminder())
            items = wire_items(self.session.steps, self.server.identity)
            guess = self.tokens(self.session.steps)
            cap = self.server.profile.max_tokens or MAX_REPLY_TOKENS
            cap = max(min(cap, int((self.server.window - guess) * 0.9)), 32)
            if (items, cap) == refused:
                break
            self.show_gauge()
            try:
                response = self.server.complete(self.fields, items, cap, self.emit)
                self.account(response, items, guess)
                return response
            except Overflow as overflow:
                refused = (items, cap)
                if not self.server.narrow(overflow, guess):  # then the guess was too low
                    self.session.scale *= min(max(self.server.window / guess, 1.1), 4)
                self.emit(
                    Notice(f"{overflow} Going on in a window of {self.server.window:,} tokens.")
                )
        raise Failure(
            f"The conversation does not fit the server's window, however it is shortened.\n{RAISE_WINDOW}"
        )

    def was_cut(self, counted: int, items: list[Json], guess: int) -> bool:
        """A server that drops old messages counts fewer tokens than before, or than is possible."""
        served = self.server.served
        if not self.server.may_cut_prompts() or counted <= 256 or guess <= max(2048, served / 2):
            return False
        if counted < self.last_count or 0 < served < guess:
            return True
        if counted >= guess * 0.6:
            return False
        varied = re.sub(r"(.)\1{3,}", "", str(texts(items)))  # a run of one character is cheap
        return counted < len(varied) / 8

    def account(self, response: Response, items: list[Json], guess: int) -> None:
        counted = response.tokens("input")
        written = response.tokens("output")
        plain = without_reasoning(items)  # templates may leave old reasoning out
        was_cut = self.was_cut(counted, plain, guess)
        scale = self.session.scale
        if counted and not was_cut:
            scale = min(max(scale * counted / guess, 0.2), 5)
        seconds = round(time.monotonic() - response.began, 3) if response.began else 0
        usage = Usage(counted, written, response.cost(), seconds)
        self.session.record(as_json(usage) | {"scale": scale})
        self.emit(usage)
        self.show_gauge((counted or guess) + written)
        if was_cut:
            likely = max(1 << (max(counted, self.last_count) - 1).bit_length(), 2048)
            raise Overflow(
                f"The server silently cut the prompt. {RAISE_WINDOW}", self.server.served or likely
            )
        self.last_count = counted if len(plain) == len(items) else 0


# ==== 24 Tools ====
# The four tools. Each asks the gate, and has what it changes written down for receipts and undo.

COMMAND_SECONDS = 120
MAX_COMMAND_SECONDS = 3600


def seconds_for(timeout: int) -> float:
    if timeout > MAX_COMMAND_SECONDS:  # models trained on other agents give milliseconds
        return min(timeout / 1000, MAX_COMMAND_SECONDS)
    return timeout if timeout > 0 else COMMAND_SECONDS


class Tools:
    """For one turn."""

    def __init__(self, gate: Gate, context: Context, history: History, ledger: Ledger) -> None:
        self.gate = gate
        self.context = context
        self.history = history
        self.ledger = ledger
        self.watcher = history.watcher
        self.project = gate.places.project
        self.emit = context.emit
        self.was_interrupted = False
        self.texts_seen = 0  # before this step, whose results the model has yet to read

    def use(self, call: ToolCall) -> Result:
        """A failure is a result for the model, never a crash."""
        tool = call.item["name"]
        try:
            if call.error:
                raise Failure(call.error)
            if tool != "bash":
                return Result(tool, hide(self.file_tool(tool, **call.arguments)), failed=False)
            refuse_stand_ins(call.arguments["command"])
            run, ran = self.bash(
                call.arguments["command"], seconds_for(call.arguments.get("timeout", 0))
            )
            failed = ran.status or ran.stopped or (run.check and run.check.ending is Ending.FAILED)
            return Result(tool, run.output, bool(failed))
        except (Failure, OSError, ValueError) as error:
            self.ledger.was_denied |= isinstance(error, Denied)
            self.ledger.writes_failed += tool in ("write_file", "edit_file")
            return Result(tool, hide(f"Error: {cause(error)}"), failed=True)

    def bash(
        self, line: str, seconds: float, is_pinned: bool = False, by_user: bool = False
    ) -> tuple[Run, Ran]:
        only_looks = all(command.kind is Kind.LOOK for command in commands_in(line))

        def prepare() -> None:
            self.emit(Phase("running a command"))
            if not only_looks:
                if not self.history.has_frozen:  # the turn's first
                    self.watcher.doubt_unkept()
                self.history.before_command(self.notice_users_changes())

        job = Job(line, seconds, self.context.room, lambda output: self.emit(Progress(output)))
        ran = self.gate.run(job, prepare, by_user)
        self.was_interrupted = ran.stopped is Stop.USER
        if only_looks:
            return self.ledger.record(line, ran, None, []), ran
        changes = self.watcher.scan()
        check = check_in(line, ran, str(self.project))
        if check and is_pinned:
            check = check._replace(is_test=True)
        run = self.ledger.record(line, ran, check, changes)
        reports = self.ledger.byproducts
        self.keep([change for change in changes if not change.after or change.name not in reports])
        return run, ran

    def notice_users_changes(self) -> bool:
        changes = self.watcher.scan()
        self.ledger.note(changes, by_tool=False)
        return bool(changes)

    def keep(self, changes: list[Change]) -> None:
        self.history.current.add(changes)
        store = self.watcher.store
        lost = [name for name, before, _ in changes if before and not store.has(before.digest)]
        if lost or (changes and store.trouble):
            names = some(self.watcher.shown(lost or [change.name for change in changes]))
            reason = (
                store.trouble or "no copy of the earlier content could be kept within the limits"
            )
            self.emit(Notice(f"/undo may not be able to take back {names}: {reason}."))
            store.trouble = ""

    def file_tool(self, tool: str, path: str, **arguments: Any) -> str:
        given = self.project / os.path.expanduser(path)
        file = resolved(given)
        shown = short_name(file, self.project)
        self.emit(Call(tool, shown))
        if tool != "read_file" and path.endswith("/"):
            raise Failure(f"{path} names a folder. Name a file; its folders are created with it.")
        creates = arguments.get("old_string") == "" and not file.exists()
        if tool != "write_file" and not creates:  # an edit that misses shows lines too
            self.require_existing(file, shown)
            self.gate.allow_reading(given)
        if tool == "read_file":
            return page_of(file, self.context.room, **arguments) + self.rules_over(file)
        return self.write(file, shown, arguments) + self.rules_over(file)

    def require_existing(self, file: Path, shown: str) -> None:
        if os.path.lexists(file):
            return
        if not file.is_relative_to(self.project):  # small models invent absolute paths
            raise Failure(
                f"There is no {file}. Give a path relative to the project, such as {file.name}."
            )
        nearest = nearest_path(file, self.project)
        hint = f"Did you mean {nearest}?" if nearest else "Check the path, or use write_file."
        raise Failure(f"{shown}: No such file. {hint}")

    def rules_over(self, file: Path) -> str:
        """Names each AGENTS.md between the project and the file, the first time."""
        found = [folder / "AGENTS.md" for folder in folders_down(self.project, file)[1:]]
        names = [
            rules.relative_to(self.project).as_posix() for rules in found if os.path.isfile(rules)
        ]
        notes = [f"\n{NOTE}{name} has rules for files here. Read it." for name in names]
        return "".join(
            note for note in notes if not any(note in text for text in self.context.session.seen)
        )

    def write(self, file: Path, shown: str, arguments: Json) -> str:
        before = current_text(file)
        after = planned_text(before, arguments)
        if before and "content" in arguments:
            self.require_seen(before, after, shown)
        data = after.encode(errors="surrogateescape")
        rows = numbered_diff(before or "", after)
        self.gate.write(file, data, rows, self.watching_write(file, before, data))
        self.ledger.writes_made += before is not None
        written = [row[1:].lstrip().partition(" ")[2] for row in rows if row.startswith("+")]
        self.context.session.record({"type": "seen", "text": "\n".join(written)})
        added, removed = added_and_removed(rows)
        summary = f"{'Created' if before is None else 'Changed'} {shown}: {added} lines added, {removed} removed."
        return f"{summary} {oddity_of(arguments.get('content', ''))}".strip()

    def require_seen(self, before: str, after: str, shown: str) -> None:
        readable = before.encode(errors="surrogateescape").decode(errors="replace")
        session = self.context.session
        if unseen_lines(readable, after, session.seen[: self.texts_seen] + session.written):
            problem = f"{shown} has lines that you have not seen, and this would drop them"
            raise Failure(
                f"Nothing was written: {problem}. Read the whole file first, or use edit_file."
            )

    @contextlib.contextmanager
    def watching_write(self, file: Path, before: str | None, data: bytes) -> Iterator[None]:
        if current_text(file) != before:
            raise Failure(f"{file.name} changed while the user was being asked. Read it again.")
        name = self.watcher.name_of(file)
        if not name:
            yield
            return
        self.ledger.note(self.watcher.scan_before_writing(name), by_tool=False)
        old = self.watcher.version(name)
        new = Version(digest_of(data), old.mode if old else stat.S_IFREG | 0o644)
        self.history.before_write(Change(name, old, new))
        try:
            yield
        finally:
            changes = self.watcher.scan_files([name])
            self.ledger.note(changes, by_tool=True)
            self.keep(changes or [Change(name, old, old)])  # or the write failed


# ==== 25 Loop ====
# Emits events and asks questions, and knows no terminal. KeyboardInterrupt cancels at any moment.

MAX_STALLS = 5  # steps that bring nothing new; one that does wins half of one back
REPEATED = f"{NOTE}You already made this call and got this result. Do something else, or finish.\n"
DISCARDED = "Your last reply was discarded."
AGAIN = "Then give your whole final answer again."


class Options(NamedTuple):
    prompt: str
    headless: bool
    check: str
    model: str
    resume: str | None  # a session's id, or "" for the most recent
    mode: Mode
    max_steps: int
    update: bool


class Pinned(NamedTuple):
    line: str  # empty if no check is pinned
    by_user: bool  # with --check, so that it needs no approval
    always: bool  # also after a turn that changed nothing

    def rule(self) -> str:
        return f"{PINNED} `{self.line}`" if self.line else UNPINNED

    def is_told_by(self, texts: list[str]) -> bool:
        rulings = [text for text in texts if PINNED in text or UNPINNED in text]
        return self.rule() in [UNPINNED, *rulings][-1]


class Turn:
    """Runs steps until there is an outcome."""

    def __init__(self, tools: Tools, pinned: Pinned, steering: Callable[[], list[str]]) -> None:
        self.tools = tools
        self.ledger = tools.ledger
        self.context = tools.context
        self.session = tools.context.session
        self.emit = tools.emit
        self.pinned = pinned
        self.steering = steering
        self.results: set[int] = set()  # each call with its result and the state of things then
        self.stalls = 0.0
        self.slips: collections.Counter[Slip] = collections.Counter()  # since the last call
        self.rejections: list[Outcome] = []
        self.unfinished = ""  # the start of an answer that was cut off
        self.was_concluded = False  # by a final reply, rather than cut short

    def run(self, max_steps: int) -> Outcome:
        for _ in range(max_steps):
            if outcome := self.step():
                return outcome
        return Outcome(Status.UNVERIFIED, f"stopped at the limit of {max_steps} steps")

    def step(self) -> Outcome | None:
        try:
            response = self.context.request(self.reminder)
        except Unparsable as error:
            return self.send_back(UNPARSABLE._replace(hint=f"{PARSER_HINT} It said: {error}"), [])
        said = understood(response, self.session.call_ids())
        if said.calls:
            return self.act(said)
        if self.steer(said.items):
            return None
        slip = slip_in(said)
        stands = slip and slip.stands and (self.slips[slip] or excuse_in(said.words) is not None)
        if slip and not stands:
            self.unfinished += said.words if slip is CUT_OFF else ""
            return self.send_back(slip, said.items)
        return self.conclude(said)

    def changed_names(self) -> list[str]:
        return self.ledger.watcher.shown(change.name for change in self.ledger.changed())

    def reminder(self) -> str:
        """What the model must still know after a shrink."""
        changed = some(self.changed_names(), 20)
        facts = (
            [f"Older steps were shortened. Files you have changed: {changed}."] if changed else []
        )
        if not self.pinned.is_told_by([self.session.instructions]):
            facts.append(self.pinned.rule())
        return "".join(f"{NOTE}{fact}\n" for fact in facts)

    def act(self, said: Said) -> Outcome | None:
        self.tools.texts_seen = len(self.session.seen)
        self.session.add(self.context.server.identity, said.items)
        if said.words.strip():
            self.emit(Remark(said.words))
        if said.printed and not self.context.has_hinted:
            self.context.has_hinted = True
            self.emit(Notice(f"A call came as text. {PARSER_HINT}"))
        with self.context.server.kept_loaded():
            news = [self.answer(call) for call in said.calls]
        self.slips.clear()
        self.unfinished = ""
        self.steer([])
        self.stalls = max(self.stalls - 0.5, 0) if any(news) else self.stalls + 1
        if self.stalls >= MAX_STALLS:
            return Outcome(
                Status.UNVERIFIED, "stopped, because the model kept repeating the same calls"
            )
        return None

    def answer(self, call: ToolCall) -> bool:
        """Runs a call and records its result. Returns whether that brought anything new."""
        result = self.tools.use(call)
        state = (self.context.shrinks, *self.ledger.now.values())
        mark = hash((*call.arguments.items(), result, state))
        is_new = mark not in self.results
        self.results.add(mark)
        output = result.text if is_new else REPEATED + result.text
        self.session.record({"type": "item", "item": result_item(call.item["call_id"], output)})
        self.emit(result)
        if self.tools.was_interrupted:
            raise KeyboardInterrupt
        return is_new

    def tell(self, note: str, reply: list[Json]) -> None:
        """Many templates drop all reasoning before a user message, and the cache with it. So a note
        goes at the end of the last result, in place of the reply that it answers."""
        if self.session.ends_in_result() and not self.unfinished:
            text = f"\n\n{NOTE}{DISCARDED}\n{note}" if reply else f"\n\n{note}"
            self.session.record({"type": "note", "text": text})
        else:
            self.session.add(self.context.server.identity, reply)
            self.session.add(PROGRAM, [message("user", note)])

    def steer(self, reply: list[Json]) -> bool:
        """Passes on what the user has added meanwhile, if anything."""
        additions = self.steering()
        for text in additions:
            self.emit(Steering(text))
            self.session.record({"type": "steering", "text": text})
        if additions:
            self.tell("\n".join(STEERED + text for text in additions), reply)
        return bool(additions)

    def send_back(self, slip: Slip, reply: list[Json]) -> Outcome | None:
        self.slips[slip] += 1
        self.stalls += not slip.stands
        if self.slips[slip] > slip.tries or self.stalls >= MAX_STALLS:
            return Outcome(
                Status.UNVERIFIED,
                f"stopped, because the model kept {slip.habit}\n{slip.hint}".strip(),
            )
        self.emit(Notice(f"The model is sent back for {slip.habit}. {slip.hint}".strip()))
        self.tell(NOTE + slip.note, reply)
        return None

    def conclude(self, said: Said) -> Outcome | None:
        reply = self.unfinished + said.words
        self.unfinished = ""
        self.emit(Reply(reply))
        outcome = self.judge(reply)
        was_told = outcome.only_once and any(earlier.only_once for earlier in self.rejections)
        if not outcome.advice or was_told or len(self.rejections) == MAX_REJECTIONS:
            self.session.add(self.context.server.identity, said.items)
            self.was_concluded = True
            return outcome
        self.rejections.append(outcome)
        self.emit(Rejection(outcome.reason))
        self.tell(
            f"{NOTE}Not accepted: {outcome.reason}. {outcome.advice} {AGAIN} {GIVE_UP}", said.items
        )
        return None

    def judge(self, reply: str) -> Outcome:
        changed = self.ledger.changed()
        inherited = self.inherited()
        outcome = self.failure_before_checks(reply, bool(changed)) or self.checked(
            offers_in(reply), changed, inherited
        )
        if outcome and outcome.status is Status.VERIFIED and not (changed or inherited):
            return outcome._replace(status=Status.UNCHANGED)
        if outcome:
            return outcome
        if inherited:
            names = some(self.ledger.watcher.shown(change.name for change in inherited), 4)
            return Outcome(
                Status.UNVERIFIED,
                f"a turn that was cut short left {names} unchecked\nAsk for a test run, or /undo it.",
            )
        return Outcome(Status.DOCS if changed else Status.UNCHANGED)

    def checked(
        self, offers: list[str], changed: list[Change], inherited: list[Change]
    ) -> Outcome | None:
        """By the pinned check or by the five rules. None if this turn calls for neither."""
        if self.pinned.line and (changed or offers or self.pinned.always):
            return self.run_pinned()
        needs_receipt = not all(is_prose(change.name) for change in changed)
        is_docs_turn = changed and not needs_receipt and not inherited
        if is_docs_turn or not (needs_receipt or offers):
            return None
        if any(run.check for run in self.ledger.runs):
            self.tools.notice_users_changes()
        return judge_receipt(self.ledger, offers)

    def failure_before_checks(self, reply: str, has_changes: bool) -> Outcome | None:
        excuse = excuse_in(reply)
        if self.tools.gate.nobody_answered:
            return Outcome(
                Status.UNVERIFIED,
                "a call was denied, with nobody to ask; --yolo approves everything",
            )
        if excuse is not None:
            return Outcome(Status.UNVERIFIED, f"the model says: {excuse}")
        if has_changes or not self.ledger.has_failed_writes():
            return None
        if self.ledger.was_denied:
            return Outcome(Status.UNVERIFIED, "the change was denied")
        return rejection(
            "every write and edit failed, so nothing changed", "Read the file and make the change."
        )

    def inherited(self) -> list[Change]:
        return [change for change in self.tools.history.unchecked() if not is_prose(change.name)]

    def run_pinned(self) -> Outcome:
        try:
            with self.context.server.kept_loaded():
                run, ran = self.tools.bash(
                    self.pinned.line,
                    MAX_COMMAND_SECONDS,
                    is_pinned=True,
                    by_user=self.pinned.by_user,
                )
        except Denied:
            return Outcome(Status.UNVERIFIED, "the pinned check was not allowed to run")
        outcome = judge_pinned(self.ledger, run, ran)
        self.emit(Result("bash", run.output, failed=outcome.status is not Status.VERIFIED))
        if self.tools.was_interrupted:
            raise KeyboardInterrupt
        return outcome

    def verdict(self, outcome: Outcome) -> Verdict:
        changed = {change.name: change for change in self.ledger.changed()}
        if outcome.status is Status.VERIFIED:  # the check has covered those too
            changed |= {change.name: change for change in self.inherited()}
        verdict = verdict_of(self.ledger, outcome, sorted(changed.values()))
        is_pinned = self.pinned.line and outcome.run
        return verdict._replace(check=self.pinned.line) if is_pinned else verdict


class Agent:
    """What lasts from turn to turn."""

    def __init__(self, options: Options, listener: Emit, ask: Ask) -> None:
        self.options = options
        self.listener = listener
        self.places = Places()
        self.config = Config(self.places)
        self.gate = Gate(options.mode, self.places, ask, self.emit)
        self.watcher = Watcher(self.places, Store(self.places), self.emit)
        self.byproducts: set[str] = set()
        if self.config.logging:
            with contextlib.suppress(OSError):
                self.places.save(self.places.private_folder / "log.txt", "")
        url = os.environ.get("CODEHAMR_URL", "").strip()
        self.first_choice = Choice(self.config.active, options.model, url, by_user=False)
        if options.model in self.config.profiles:
            self.first_choice = Choice(options.model, "", url)
        if options.resume is None:
            session = self.new_session()
        else:
            session = load_session(self.places, options.resume, self.emit)
        self.context = Context(session, self.server_for(self.first_choice, self.config), self.emit)
        self.history = History(session.id, self.watcher)

    @property
    def session(self) -> Session:
        return self.context.session

    @property
    def server(self) -> Server:
        return self.context.server

    @property
    def pinned(self) -> Pinned:
        return Pinned(
            self.options.check or self.config.check, bool(self.options.check), self.options.headless
        )

    def server_for(self, choice: Choice, config: Config) -> Server:
        return Server(
            config.profile(choice, None if self.options.mode is Mode.YOLO else self.gate.ask)
        )

    def use(self, name: str, model: str, config: Config) -> None:
        url = self.first_choice.url if name == self.first_choice.name else ""
        self.context = Context(
            self.session, self.server_for(Choice(name, model, url), config), self.emit
        )

    def new_session(self) -> Session:
        return Session(
            self.places, instructions_for(self.places, self.pinned.line, self.emit), self.emit
        )

    def open(self, session: Session) -> None:
        self.context = Context(session, self.server, self.emit)
        self.history = History(session.id, self.watcher)

    def emit(self, event: Event) -> None:
        if self.config.logging and not isinstance(event, LIVE_EVENTS):
            entry = "\n  ".join(f"{key}: {value}" for key, value in as_json(event).items())
            with contextlib.suppress(OSError):
                self.places.append(
                    self.places.private_folder / "log.txt", f"{time.strftime('%H:%M:%S')} {entry}"
                )
        self.listener(event)

    def turn(self, prompt: str, steering: Callable[[], list[str]] = lambda: []) -> Verdict:
        """Always ends in a verdict."""
        totals = self.session.totals
        scale = self.session.scale
        self.gate.nobody_answered = False
        self.history.begin_turn()
        tools = Tools(self.gate, self.context, self.history, Ledger(self.watcher, self.byproducts))
        turn = Turn(tools, self.pinned, steering)
        try:
            self.emit(Prompt(prompt))
            self.emit(Phase("asking the server"))
            self.server.survey(self.emit)
            self.bring_up_to_date()
            self.context.add_prompt(prompt)
            outcome = turn.run(self.options.max_steps)
        except KeyboardInterrupt:
            outcome = Outcome(Status.CANCELLED)
        except (Failure, OSError) as error:
            outcome = Outcome(Status.ERROR, hide(cause(error)))
            self.session.scale = min(self.session.scale, scale)  # or no prompt would ever fit again
        spent = {key: round(total - totals[key], 9) for key, total in self.session.totals.items()}
        verdict = Verdict(outcome.status, outcome.reason, changed=turn.changed_names(), **spent)
        with contextlib.suppress(KeyboardInterrupt, OSError):  # the details can take a moment
            verdict = turn.verdict(outcome)._replace(**spent)
        self.history.end_turn(not turn.was_concluded, verdict.status is Status.VERIFIED)
        if self.session.path:
            self.session.record(as_json(verdict))
        self.emit(verdict)
        return verdict

    def bring_up_to_date(self) -> None:
        """The instructions stay as the session began, for the cache. What has changed is said."""
        prompts = [step.items[0]["content"] for step in self.session.steps if step.role == "user"]
        told = [self.session.instructions, *prompts, *self.session.asides]
        if not self.pinned.is_told_by(told):
            self.session.tell_later(self.pinned.rule())
        last_said = [self.session.instructions, *(text for text in told if NOTE + MOVED in text)][
            -1
        ]
        if "Directory: " in last_said and directory_line(self.places) not in last_said:
            self.session.tell_later(f"{MOVED} {directory_line(self.places)})")

    def run_users_command(self, line: str, was_typed: bool) -> None:
        """What it changes is the user's own work, so it asks for no receipt and is no turn."""
        job = Job(
            line, MAX_COMMAND_SECONDS, self.context.room, lambda output: self.emit(Progress(output))
        )
        with self.server.kept_loaded():
            ran = self.gate.run(
                job, lambda: self.emit(Phase("running a command")), by_user=was_typed
            )
        output = with_status_line(ran, None)
        self.emit(Result(USER, output, failed=bool(ran.status)))
        self.session.tell_later(f"The user ran:\n$ {line}\n{output}")

    def undo(self) -> Undone:
        undone = self.history.undo()
        if undone.restored:
            if self.session.verdict:  # or a resume would offer to undo it again
                self.session.record(self.session.verdict | {"changed": [], "lines": []})
            names = some(undone.restored, 30)
            self.session.tell_later(
                f"The user undid an earlier turn. These files are as before it: {names}."
            )
        return undone


# ################################## Part 3: The front ends ########################################

# ==== 26 Event lines ====
# What each event looks like. All outside text passes `printable` on its way to a screen.

Line = list[tuple[str, str]]  # pieces of style and text; a style names colours and attributes
UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
BADGES = {
    Status.VERIFIED: ("green", "✓ VERIFIED"),
    Status.UNVERIFIED: ("yellow", "✗ UNVERIFIED"),
    Status.ERROR: ("red", "! ERROR"),
    Status.DOCS: ("dim", "○ docs"),
    Status.UNCHANGED: ("dim", "○ unchanged"),
    Status.CANCELLED: ("dim", "■ cancelled"),
}
HEADLINES = {Status.DOCS: "only prose was changed", Status.UNCHANGED: "no project file was changed"}
VERBS = {"bash": "$", "read_file": "read", "write_file": "write", "edit_file": "edit"}
DIFF_STYLES = {"+": "green", "-": "red"}


def printable(text: str) -> str:
    """Control characters are spelt out, so that they do nothing and hide nothing."""
    return UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], hide(text))


def block(style: str, text: str, lead: str = "") -> list[Line]:
    rows = enumerate(text.split("\n"))
    return [[(style, " " * len(lead) if number else lead), (style, row)] for number, row in rows]


def dollars(cost: float) -> str:
    return f"${cost:.2f}" if cost >= 0.1 else f"${cost:.4f}"


def verdict_details(verdict: Verdict) -> list[tuple[str, str, str]]:
    """Rows of label, style and text."""
    changed = []
    for name, lines in itertools.zip_longest(verdict.changed, verdict.lines):
        changed.append(f"{name} +{lines[0]} -{lines[1]}" if lines else name)
    red = []
    for name, counts in itertools.zip_longest(verdict.still_red, verdict.failures):
        before = "" if not counts or counts[1] is None else f", {counts[1]} before the change"
        red.append(f"{brief(name)} ({counts[0]} failing{before})" if counts else brief(name))
    may_regret = verdict.changed and verdict.status not in (Status.VERIFIED, Status.DOCS)
    rows = [
        ("check", "", brief(verdict.check, 300)),
        ("receipt", "bold", brief(verdict.receipt, 300)),
        ("changed", "", some(changed)),
        ("tests changed", "yellow", some(list(verdict.tests_changed), 50)),
        ("still red", "red", some(red)),
        ("next", "dim", "/diff shows the changes, /undo takes them back" if may_regret else ""),
    ]
    return [row for row in rows if row[2]]


def verdict_lines(verdict: Verdict) -> list[Line]:
    colour, badge = BADGES[verdict.status]
    headline, _, advice = HEADLINES.get(verdict.status, verdict.reason).partition("\n")
    head = [(colour, badge)] if colour == "dim" else [(f"{colour} bold rev", f" {badge} ")]
    if verdict.red_green:
        head += [("", "  "), ("red", "red"), ("", " → "), ("green", "green")]
    lines = [[*head, (colour, f"  {headline}")] if headline else head]
    if advice:
        lines += block("", advice, "  ")
    details = verdict_details(verdict)
    width = max((len(label) for label, _, _ in details), default=0)
    for label, style, text in details:
        lines.append([(colour, " │ "), ("dim", f"{label:{width}}  "), (style, text)])
    return lines


def diff_lines(diff: Diff) -> list[Line]:
    rows = diff.rows
    if len(rows) > 40 and not diff.asks:
        rows = [*rows[:40], f"… {len(rows) - 40} more rows"]
    return [[(DIFF_STYLES.get(row[0], "dim"), f"  {row}")] for row in rows]


def result_lines(result: Result, width: int = 200) -> list[Line]:
    *rows, last = result.text.split("\n")
    if result.tool != "bash" and result.tool in PARAMETERS and not result.failed:
        numbers = [
            number for number, tab, _ in (row.partition("\t") for row in (*rows, last)) if tab
        ]
        more = ", and there are more" if "\n[more: " in result.text else ""
        is_listing = numbers and numbers[0].isdecimal()
        return [[("dim", f"  lines {numbers[0]}-{numbers[-1]}{more}")]] if is_listing else []
    if result.tool == USER:  # all of it was asked for
        lines: list[Line] = [[("", f"  {row}")] for row in rows]
    else:
        rows = [f"… {len(rows) - 4} more lines", *rows[-4:]] if len(rows) > 5 else rows
        lines = [[("dim", f"  {row}".expandtabs(4)[:width])] for row in rows]
    return lines + block("red" if result.failed else "dim", last, "  ")


def event_lines(event: Event) -> list[Line]:
    if isinstance(event, Call):
        return block("bold", event.text, f"{VERBS[event.tool]} ")
    if isinstance(event, Diff):
        return diff_lines(event)
    if isinstance(event, Result):
        return result_lines(event)
    if isinstance(event, Verdict):
        return verdict_lines(event)
    if isinstance(event, Rejection):
        return [[("yellow bold", "↩ Rejected: "), ("yellow", event.text)]]
    if isinstance(event, Retry):
        return block("yellow", f"{event.text}; trying again in {event.seconds:g} s", "! ")
    if isinstance(event, Shrink):
        return block("dim", f"Made room: older steps were shortened to {event.tokens:,} tokens.")
    if isinstance(event, Notice):
        return block("yellow", event.text, "! ")
    if isinstance(event, Steering):
        return block("cyan bold", event.text, "> ")
    return block("", event.text) if isinstance(event, Info) else []


def put(stream: IO[str], text: str) -> bool:
    """A reader that has gone away loses its text and stops nothing."""
    with contextlib.suppress(OSError, AttributeError, ValueError):
        stream.write(text)
        stream.flush()
        return True
    return False


def put_lines(stream: IO[str], lines: list[Line]) -> None:
    if lines:
        put(stream, "".join(printable("".join(text for _, text in line)) + "\n" for line in lines))


# ==== 27 Line mode ====
# The front ends without a screen: for pipes, dumb terminals and Windows, and for -p.


class Entry(NamedTuple):
    """A prompt or a command from the user."""

    text: str
    was_typed: bool  # at the terminal; not pasted, piped or given as an argument

    def shell_line(self) -> str:
        """`![` begins an image in markdown."""
        line = self.text.strip()
        return line[1:].strip() if line[:1] == "!" and line[1:2] != "[" and "\n" not in line else ""

    def slash_word(self) -> str:
        """A prompt may begin with a path."""
        word = self.text.strip().partition(" ")[0]
        is_word = word.startswith("/") and word[1:].isalpha() and word.isascii()
        return word.lower() if is_word and not os.path.exists(word) else ""

    def is_prompt(self) -> bool:
        return not (self.shell_line() or self.slash_word())


class Plain:
    def __init__(self) -> None:
        self.open_line: Stream | None = None  # the stream whose last line is unfinished
        self.has_ended = False

    def emit(self, event: Event) -> None:
        if isinstance(event, Delta):
            if event.text and event.stream is not Stream.ARGUMENTS:
                self.continue_with(event.stream)
                put(sys.stdout, printable(event.text))
            return
        lines = event_lines(event)
        if isinstance(event, Verdict) and event.status is Status.CANCELLED:
            self.open_line = Stream.TEXT  # the terminal has echoed ^C
        if lines or isinstance(event, Usage):
            self.continue_with(None)
        put_lines(sys.stdout, lines)

    def continue_with(self, stream: Stream | None) -> None:
        if stream is not self.open_line:
            put(sys.stdout, "\n" if self.open_line else "")
            put(sys.stdout, "(thinking) " if stream is Stream.REASONING else "")
            self.open_line = stream

    def read_line(self, label: str) -> str:
        put(sys.stdout, printable(label))
        line = "" if self.has_ended else sys.stdin.readline()
        if not line:
            put(sys.stdout, "\n")
            raise EOFError
        return line.rstrip()

    def discard_typing(self) -> bool:
        """What was typed before a question is no answer. Returns whether a line was under way."""
        typed = b""
        if sys.platform == "win32":
            import msvcrt

            while msvcrt.kbhit():
                typed += msvcrt.getch()
        else:
            cooked = termios.tcgetattr(0)
            termios.tcsetattr(
                0, termios.TCSANOW, [*cooked[:3], cooked[3] & ~termios.ICANON, *cooked[4:]]
            )
            typed = os.read(0, 1 << 16) if select.select([0], [], [], 0)[0] else b""
            termios.tcsetattr(0, termios.TCSAFLUSH, cooked)
        return typed[-1:] not in b"\r\n"

    def ask(self, question: Question) -> str:
        import getpass

        while sys.stdin.isatty():
            if self.discard_typing():
                self.read_line(
                    "A question is waiting. What you were typing is dropped; press Enter: "
                )
            read = getpass.getpass if question.secret else self.read_line
            answer = read(f"{question.wording()} ")
            if question.accepts(answer.strip()):
                return answer.strip()
        answer = self.read_line(f"{question.wording()} ")
        if not question.accepts(answer):
            fact = "The piped line is no answer, so no more are read."
            self.emit(Notice(f"{fact} To send piped text, add -p."))
            self.has_ended = True  # it is data, and a later line of it must not approve anything
            raise EOFError
        return answer

    def read_entry(self) -> Entry:
        return Entry(self.read_line("> ").strip(), sys.stdin.isatty())

    def take_steering(self) -> list[str]:
        return []


class Headless:
    """Stdout holds the final reply alone, or one JSON event a line."""

    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        self.reply = ""
        self.delivered = True

    def emit(self, event: Event) -> None:
        if isinstance(event, LIVE_EVENTS):
            return
        if isinstance(event, (Reply, Rejection)):
            self.reply = event.text if isinstance(event, Reply) else ""
        if self.as_json:
            self.delivered = put(sys.stdout, hide(json.dumps(as_json(event))) + "\n")
        elif isinstance(event, Verdict) and self.reply:
            self.delivered = put(
                sys.stdout, printable(self.reply.strip().replace("\r\n", "\n")) + "\n"
            )
        is_trouble = isinstance(event, Notice) or (
            isinstance(event, Verdict) and event.status is Status.ERROR
        )
        if is_trouble or not self.as_json:
            put_lines(sys.stderr, event_lines(event))

    def ask(self, question: Question) -> NoReturn:
        raise EOFError


# ==== 28 Editor ====
# Touches nothing. Text from the keyboard becomes keys, and keys change a draft.


class Key(enum.Enum):
    """Each with its terminfo capability, then what xterm and the control keys send."""

    UP = ("kcuu1", "\x1b[A", "\x1bOA", "\x10")
    DOWN = ("kcud1", "\x1b[B", "\x1bOB", "\x0e")
    LEFT = ("kcub1", "\x1b[D", "\x1bOD", "\x02")
    RIGHT = ("kcuf1", "\x1b[C", "\x1bOC", "\x06")
    HOME = ("khome", "\x1b[H", "\x1bOH", "\x1b[1~", "\x01")
    END = ("kend", "\x1b[F", "\x1bOF", "\x1b[4~", "\x05")
    WORD_LEFT = ("kLFT5", "\x1bb", "\x1b[1;5D", "\x1b[1;3D", "\x1b\x1b[D")
    WORD_RIGHT = ("kRIT5", "\x1bf", "\x1b[1;5C", "\x1b[1;3C", "\x1b\x1b[C")
    BACKSPACE = ("kbs", "\x7f", "\x08")
    DELETE = ("kdch1", "\x1b[3~")
    KILL_WORD = ("", "\x17", "\x1b\x7f")
    KILL_NEXT_WORD = ("", "\x1bd")
    KILL_LEFT = ("", "\x15")
    KILL_RIGHT = ("", "\x0b")
    YANK = ("", "\x19")
    NEWLINE = ("", "\n", "\x1b\r", "\x1b\n", "\x1bOM")
    ENTER = ("", "\r", "\x1b[13u")
    TAB = ("", "\t")
    CANCEL = ("", "\x03")
    ESCAPE = ("", "\x1b", "\x1b[27u")
    EOF = ("", "\x04")
    REDRAW = ("", "\x0c")
    SUSPEND = ("", "\x1a")
    TEXT = ("",)
    PASTE = ("", "\x1b[200~")


PASTE_END = "\x1b[201~"
ESCAPE_SECONDS = 0.1  # with nothing after it for so long, an escape is the key of that name
KEY_CODE = r"(?s)\x1b{1,2}(\[[0-?]{0,32}[ -/]?[@-~]|O.)|\x1b[^\[O\x1b\x03]|[^\x00-\x1f\x7f]+|."
UNFINISHED_KEY = r"\x1b(\[[0-?]{0,32}[ -/]?|O)?\Z"
MODIFIED_ENTER = r"\x1b\[(13;\d+[u~]|27;\d+;13~)"
FOLDED = 0x100000  # from here on, a private-use character stands for a long paste
REACH_BACK = {
    Key.WORD_LEFT: r"\W*\w*",
    Key.KILL_WORD: r"\s*\S*",
    Key.HOME: ".*",
    Key.KILL_LEFT: ".+|\n?",
}
REACH_ON = {
    Key.WORD_RIGHT: r"\W*\w*",
    Key.KILL_NEXT_WORD: r"\W*\w*",
    Key.END: ".*",
    Key.KILL_RIGHT: ".+|\n?",
}
KILLS = (Key.KILL_WORD, Key.KILL_NEXT_WORD, Key.KILL_LEFT, Key.KILL_RIGHT)
Completer = Callable[[str], list[str]]  # from the text before the cursor to what it could become


class Keyboard:
    def __init__(self, capability: Callable[[str], str | None]) -> None:
        self.keys = {capability(key.value[0]): key for key in Key}
        self.keys |= {code: key for key in Key for code in key.value[1:]}
        self.pending = ""  # the start of a code
        self.fed_at = 0.0
        self.paste: list[str] | None = None

    def feed(self, text: str) -> Iterator[tuple[Key, str]]:
        """Yields each key, with the text that was typed or pasted."""
        self.fed_at = time.monotonic()
        if self.paste is not None and text == "\x03":
            text = PASTE_END + text  # the end of a paste was lost, and Ctrl+C must still work
        text = self.pending + text
        self.pending = ""
        has_controls = re.search(r"[^\t\n\r -~\x80-\U0010ffff]", text)
        if self.paste is None and not has_controls and "\r" in text.rstrip("\r"):
            self.paste = []  # lines that arrive at once were pasted, marked or not
            text += PASTE_END
        at = 0
        while at < len(text):
            if self.paste is not None:
                at = yield from self.take_paste(self.paste, text, at)
            elif re.compile(UNFINISHED_KEY).match(text, at):
                self.pending = text[at:]
                return
            elif code := re.compile(KEY_CODE).match(text, at):
                at = code.end()
                yield from self.key_for(code[0])

    def take_paste(
        self, paste: list[str], text: str, at: int
    ) -> Generator[tuple[Key, str], None, int]:
        end = text.find(PASTE_END, at)
        if end < 0:
            kept = max(len(text) - len(PASTE_END), at)
            paste.append(text[at:kept])
            self.pending = text[kept:]
            return len(text)
        self.paste = None
        yield Key.PASTE, ("".join(paste) + text[at:end]).replace("\r\n", "\n").replace("\r", "\n")
        return end + len(PASTE_END)

    def key_for(self, code: str) -> Iterator[tuple[Key, str]]:
        if self.keys.get(code) is Key.PASTE:
            self.paste = []
        elif code in self.keys or code[0] >= " ":
            yield self.keys.get(code, Key.TEXT), code
        elif re.fullmatch(MODIFIED_ENTER, code):
            yield Key.NEWLINE, code

    def is_waiting(self) -> bool:
        return bool(self.pending) and self.paste is None

    def lapse(self) -> Iterator[tuple[Key, str]]:
        """Ends the wait for the rest of a code."""
        if self.is_waiting() and time.monotonic() > self.fed_at + ESCAPE_SECONDS:
            code = self.pending
            self.pending = ""
            yield from self.key_for(code)


@functools.lru_cache(4096)
def cells(character: str) -> int:
    if character != "\ufe0f" and unicodedata.category(character) in ("Mn", "Me", "Cf"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


def width_of(text: str) -> int:
    return len(text) if text.isascii() else sum(map(cells, text))


def fitting(text: str, width: int) -> int:
    """How many characters fit in so many cells."""
    head = text[: width * 4]
    if head.isascii():
        return min(len(text), width)
    return sum(used <= width for used in itertools.accumulate(map(cells, head)))


class Spot(NamedTuple):
    """A place that the cursor can take."""

    row: int
    column: int
    drawn: str


class Editor:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.was_typed = True  # nothing in it was pasted
        self.pastes: list[str] = []
        self.killed = ""
        self.history: list[str] = []
        self.recalled = 0  # how far back in the history
        self.draft = ""  # what was being typed before that
        self.complete: Completer = lambda _: []
        self.cycle: list[str] = []  # the completions that Tab goes through

    def set(self, text: str) -> None:
        self.text = text
        self.at = len(text)
        self.recalled = 0
        self.cycle = []
        self.was_typed |= not text

    def replace(self, start: int, end: int, text: str) -> None:
        self.text = self.text[:start] + text + self.text[end:]
        self.at = start + len(text)

    def folded(self, text: str) -> str:
        if len(text) <= 1000 and text.count("\n") < 10:
            return text
        self.pastes.append(text)
        self.was_typed = False
        return chr(FOLDED + len(self.pastes) - 1)

    def unfolded(self, text: str, as_labels: bool = False) -> str:
        pastes = {
            mark: paste for mark, paste in enumerate(self.pastes, FOLDED) if chr(mark) in text
        }
        for mark, paste in pastes.items() if as_labels else ():
            pastes[mark] = f"[pasted {len(paste.splitlines()):,} lines, {len(paste):,} characters]"
        return text.translate(pastes)

    def layout(self, width: int, secret: bool = False) -> list[Spot]:
        spots = []
        row = column = 0
        for character in self.text + "\n":
            drawn = " " if character == "\n" else "•" if secret else character
            if not drawn.isprintable():
                drawn = printable(self.unfolded(drawn, as_labels=True)).expandtabs(4)[:width]
            if column + width_of(drawn) > width:
                row += 1
                column = 0
            spots.append(Spot(row, column, drawn))
            column += width_of(drawn)
            if character == "\n":
                row += 1
                column = 0
        return spots

    def target(self, key: Key) -> int:
        """Where a key moves to, or deletes up to."""
        backwards = key in REACH_BACK or key in (Key.LEFT, Key.BACKSPACE)
        ahead = self.text[: self.at][::-1] if backwards else self.text[self.at :]
        if reach := REACH_BACK.get(key) or REACH_ON.get(key):
            length = len(re.findall(f"^(?:{reach})", ahead)[0])
        else:  # one character with its accents
            marks = ahead if backwards else ahead[1:]
            length = 1 + len(
                list(itertools.takewhile(lambda mark: unicodedata.category(mark) == "Mn", marks))
            )
        return max(self.at - length, 0) if backwards else min(self.at + length, len(self.text))

    def climb(self, rows_down: int, width: int) -> None:
        spots = self.layout(width)
        row, column, _ = spots[self.at]
        in_row = [at for at, spot in enumerate(spots) if spot.row == row + rows_down]
        places = [at for at in in_row if spots[at].column <= column]
        back = self.recalled - rows_down
        if places:
            self.at = places[-1]
        elif 0 <= back <= len(self.history):
            self.draft = self.draft if self.recalled else self.text
            entry = self.history[-back] if back else self.draft
            self.set(self.folded(entry) if back and len(entry) > 4000 else entry)
            self.recalled = back

    def tab(self) -> None:
        """A sole completion is taken, so that the next Tab goes on from it."""
        if len(self.cycle) > 1:
            self.cycle.append(self.cycle.pop(0))
        else:
            self.cycle = list(self.complete(self.text[: self.at]))
        if self.cycle:
            self.replace(0, self.at, self.cycle[0])

    def press(self, key: Key, text: str, width: int) -> None:
        if key is Key.TAB:
            return self.tab()
        self.cycle = []
        self.was_typed &= key is not Key.PASTE
        if key in (Key.TEXT, Key.PASTE):
            self.replace(self.at, self.at, self.folded(text))
        elif key in (Key.NEWLINE, Key.YANK):
            self.replace(self.at, self.at, self.killed if key is Key.YANK else "\n")
        elif key in (Key.UP, Key.DOWN):
            self.climb(1 if key is Key.DOWN else -1, width)
        elif key in (Key.BACKSPACE, Key.DELETE, Key.EOF, *KILLS):
            start, end = sorted((self.at, self.target(key)))
            self.killed = self.text[start:end] if key in KILLS else self.killed
            self.replace(start, end, "")
        else:
            self.at = self.target(key)


# ==== 29 Screen ====
# Finished lines are printed once; the live rows under them are redrawn. The real cursor rests
# hidden on the first live row, so a resize cannot make a redraw erase too much or too little.

XTERM = {"cuu1": "A", "ed": "J", "clear": "H\x1b[2J", "rmam": "?7l", "smam": "?7h", "civis": "?25l"}
XTERM |= {"cnorm": "?25h", "sgr0": "m", "bold": "1m", "dim": "2m", "rev": "7m", "setaf": "3%p1%dm"}
COLOURS = {"red": "\x1b[31m", "green": "\x1b[32m", "yellow": "\x1b[33m", "cyan": "\x1b[36m"}
SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
MARKED = r"(`[^`]+`|(?<![\w/*])\*\*[^\s*][^*]*(?<!\s)\*\*(?![\w/]))"


def terminfo() -> dict[str, str]:
    """This terminal's codes for drawing and for keys, or xterm's if it has no usable entry."""
    import curses

    with contextlib.suppress(curses.error):
        curses.setupterm()
        if curses.tigetstr("cuu1") and curses.tigetstr("ed"):
            names = [*XTERM, *(key.value[0] for key in Key)]
            entry = {name: (curses.tigetstr(name) or b"").decode("latin-1") for name in names}
            return {name: re.sub(r"\$<[^>]*>", "", code) for name, code in entry.items()}
    return {name: f"\x1b[{code}" for name, code in XTERM.items()}


def duration(seconds: float) -> str:
    return f"{int(seconds)}s" if seconds < 60 else f"{int(seconds // 60)}m{int(seconds % 60):02}s"


def wrap(text: str, width: int, unwrapped: int = 1) -> list[str]:
    """Breaks between words and outside marked spans, until `unwrapped` rows' worth is left."""
    rows = []
    width = max(width, 4)
    hang = " " * min(len(re.findall(r"^ *(?:[-*] +|\d+\.? +)?", text)[0]), width // 3)
    while fitting(text, width * unwrapped) < len(text):
        fit = max(fitting(text, width), len(hang) + 1)
        head = text[: width * 3]
        views = (re.sub(MARKED, lambda span: "x" * len(span[0]), head), head)
        spaces = (view.rfind(" ", len(hang) + 1, fit + 1) for view in views)
        cut = next((at for at in spaces if at > 0), fit)
        rows.append(text[:cut])
        text = hang + text[cut:].removeprefix(" ")
    return [*rows, text]


def wrapped(line: Line, width: int) -> list[Line]:
    """The last piece of a line flows on under itself."""
    *lead, (style, text) = line
    indent = width_of("".join(piece for _, piece in lead))
    first, *rest = wrap(text, width - indent) if indent < width * 0.6 else [text]
    return [[*lead, (style, first)], *([("", " " * indent), (style, row)] for row in rest)]


def styled_span(span: str) -> tuple[str, str]:
    return ("cyan", span[1:-1]) if span[0] == "`" else ("bold", span[2:-2])


class Canvas:
    """The terminal's size and codes."""

    def __init__(self) -> None:
        self.code = terminfo()
        if self.code["setaf"] and not os.environ.get("NO_COLOR"):
            self.code |= COLOURS
        self.measure()

    def measure(self) -> None:
        """The last column stays free, because terminals disagree about what writing there does."""
        columns, rows = os.get_terminal_size(1)
        self.width = max((columns or 80) - 1, 5)
        self.height = rows or 24

    def paint(self, line: Line, width: int = sys.maxsize // 8) -> str:
        painted = ""
        for style, text in line:
            text = printable(text).replace("\n", "\\n").expandtabs(4)
            text = text[: fitting(text, max(width, 0))]
            width -= width_of(text)
            codes = "".join(self.code.get(name, "") for name in style.split())
            painted += f"{codes}{text}{self.code['sgr0']}" if codes and text else text
        return painted

    def draw(self, finished: list[Line], live: list[Line]) -> None:
        """One write. It erases from the second column, or tmux would keep a copy of the screen."""
        rows = [self.paint(row, self.width) for row in live[-max(self.height - 1, 1) :]]
        frame = f"\r {self.code['ed']}\r" + "".join(self.paint(line) + "\r\n" for line in finished)
        frame += self.code["rmam"] + "\r\n".join(rows) + self.code["smam"]
        put(sys.stdout, frame + "\r" + self.code["cuu1"] * (len(rows) - 1))

    def editor_rows(
        self, editor: Editor, mark: str, active: bool, secret: bool = False
    ) -> list[Line]:
        spots = editor.layout(self.width - 2, secret)
        cursor = spots[editor.at]
        lines: dict[int, Line] = {}
        for (row, at_cursor), group in itertools.groupby(
            spots, lambda spot: (spot.row, spot is cursor)
        ):
            line = lines.setdefault(
                row, [("cyan bold" if active else "dim", "  " if row else f"{mark} ")]
            )
            style = "dim" if not active else "rev" if at_cursor else ""
            line.append((style, "".join(spot.drawn for spot in group)))
        most = max(self.height // 2, 1) if active else 1
        first = max(cursor.row - most + 1, 0)
        return list(lines.values())[first : first + most]


class Transcript:
    """Turns events into finished lines, and holds streamed text until its rows can no longer change."""

    def __init__(self, canvas: Canvas) -> None:
        self.canvas = canvas
        self.finished: list[Line] = []
        self.last_kind: object = None  # a blank line parts one kind of line from the next
        self.stream: Stream | None = None
        self.pending = ""
        self.fenced = False

    def take(self, event: Event) -> None:
        if isinstance(event, Delta):
            if event.stream is not Stream.ARGUMENTS:
                if event.stream is not self.stream:
                    self.end_stream()
                self.stream = event.stream
                self.pending += event.text
        elif isinstance(event, Usage):
            self.end_stream()
        elif isinstance(event, (Call, Diff)):  # what is asked about is shown as it is
            self.add(event_lines(event), type(event), attached=isinstance(event, Diff))
        elif isinstance(event, Result):
            lines = result_lines(event, self.canvas.width)
            self.add(lines[:-1], Result, attached=True)
            self.add_prose(lines[-1:], Result, attached=True)
        else:
            self.add_prose(event_lines(event), type(event))

    def add_prose(self, lines: list[Line], kind: object, attached: bool = False) -> None:
        self.add(
            [row for line in lines for row in wrapped(line, self.canvas.width)], kind, attached
        )

    def add(self, lines: list[Line], kind: object, attached: bool = False) -> None:
        if lines:
            self.end_stream()
            self.append(lines, kind, attached)

    def append(self, lines: list[Line], kind: object, attached: bool = False) -> None:
        if lines:
            self.finished += lines if attached or self.last_kind in (kind, None) else [[], *lines]
            self.last_kind = kind

    def end_stream(self) -> None:
        if self.pending:
            self.pending += "\n"
            self.flow()
        self.stream = None
        self.fenced = False

    def styled(self, row: str) -> Line:
        if self.stream is Stream.REASONING or row.lstrip().startswith("```"):
            return [("dim", row)]
        if self.fenced:
            return [("cyan", row)]
        if row.startswith("#") and row.lstrip("#").startswith(" "):
            return [("bold", row)]
        pieces = enumerate(re.split(MARKED, row))
        return [styled_span(piece) if number % 2 else ("", piece) for number, piece in pieces]

    def flow(self) -> None:
        """Code is left for the terminal to wrap, so that it copies whole."""
        *lines, self.pending = hide(self.pending).expandtabs(4).split("\n")
        for line in map(str.rstrip, lines):
            if line or self.fenced:
                rows = [line] if self.fenced else wrap(line, self.canvas.width)
                self.append([self.styled(row) for row in rows], self.stream)
                self.fenced ^= self.stream is Stream.TEXT and line.lstrip().startswith("```")
            elif self.last_kind:
                self.last_kind = "a blank line"
        if not self.fenced:
            *rows, self.pending = wrap(self.pending, self.canvas.width, 2)
            self.append([self.styled(row) for row in rows], self.stream)

    def live_rows(self) -> list[Line]:
        rows = wrap(self.pending[-3 * self.canvas.width :], self.canvas.width)
        return [self.styled(row) for row in rows] if self.pending else []


class Meter:
    """What the agent is doing, for how long and how fast."""

    def __init__(self) -> None:
        self.gauge = Gauge("starting", 0, 0, 0)
        self.phase = ""
        self.phase_began = 0.0
        self.turn_began = 0.0
        self.turn_seconds = 0.0
        self.stream_began = 0.0
        self.deltas = 0
        self.rate = 0.0
        self.tail = ""  # of the running command's output

    def enter(self, phase: str, delay: float = 0) -> None:
        if phase != self.phase:
            self.phase = phase
            self.phase_began = time.monotonic() + delay

    def take(self, event: Event) -> None:
        if isinstance(event, Delta):
            self.count(event)
        elif isinstance(event, Usage):
            if self.deltas > 3 and event.seconds > 0.2:
                self.rate = event.output_tokens / event.seconds or self.rate
            self.deltas = 0
        elif isinstance(event, Phase):
            self.enter(event.text)
        elif isinstance(event, Retry):
            self.enter("trying again in", event.seconds)
        elif isinstance(event, Gauge):
            self.gauge = event
        elif isinstance(event, (Progress, Result)):
            self.tail = event.text.rstrip() if isinstance(event, Progress) else ""
        elif isinstance(event, Prompt):
            self.turn_began = time.monotonic()

    def count(self, delta: Delta) -> None:
        now = time.monotonic()
        if not self.deltas:
            self.stream_began = now
        self.deltas += 1
        if now > self.stream_began + 0.5:
            self.rate = self.deltas / (now - self.stream_began)
        if delta.stream is not Stream.ARGUMENTS:
            self.enter(delta.stream.value)

    def rest(self) -> None:
        if self.turn_began:
            self.turn_seconds = time.monotonic() - self.turn_began
        self.turn_began = self.deltas = 0
        self.phase = self.tail = ""

    def rows(self, is_asking: bool) -> list[Line]:
        rows: list[Line] = [
            [("dim", f"  {row}")] for row in self.tail.split("\n")[-5:] if self.tail
        ] or [[]]
        if self.phase and not is_asking:
            waited = time.monotonic() - self.phase_began
            clock = f"{duration(1 - waited if waited < 0 else waited)} · Ctrl+C cancels"
            rows.append(
                [("cyan", SPINNER[int(waited * 10) % 10]), ("", f" {self.phase} "), ("dim", clock)]
            )
        return rows

    def status(self) -> str:
        model, used, window, cost = self.gauge
        seconds = time.monotonic() - self.turn_began if self.turn_began else self.turn_seconds
        parts = [
            model,
            window and f"{used / window:.0%} of {window / 1024:.0f}k",
            seconds and duration(seconds),
            self.rate and f"{self.rate:.0f} tok/s",
            cost and dollars(cost),
        ]
        return " · ".join(part for part in parts if part)


# ==== 30 Terminal ====
# One thread reads keys and draws, so that typing and Ctrl+C never wait for the agent.

TYPING_PAUSE = 1.0  # seconds without a key before a question takes over from an empty draft


class Focus(enum.Enum):
    BUSY = enum.auto()  # the agent works, and the keys go to the draft
    READY = enum.auto()  # it waits for a prompt
    ASKING = enum.auto()  # it waits for an answer, but typing is under way in the draft
    ANSWERING = enum.auto()  # the keys go to the answer


class Wish(NamedTuple):
    """The agent waits for the answer to a question, or else for a prompt. None ends the input."""

    question: Question | None
    replies: queue.SimpleQueue[Entry | None]


class Desk:
    """Where keys go: the draft, the prompts that wait, and the agent's question."""

    def __init__(self, transcript: Transcript, interrupt: Callable[[], None]) -> None:
        self.transcript = transcript
        self.interrupt = interrupt
        self.draft = Editor()
        self.answer = Editor()
        self.focus = Focus.BUSY
        self.wish = Wish(None, queue.SimpleQueue())
        self.queued: list[Entry] = []  # for later turns
        self.steering: list[Entry] = []  # for this one
        self.last_key = Key.TEXT
        self.pressed_at = 0.0
        self.hint = ""
        self.is_quitting = False
        self.on_typing: Callable[[], None] = lambda: None

    def take(self, wish: Wish) -> None:
        self.wish = wish
        self.answer = Editor()
        self.focus = Focus.ASKING if wish.question else Focus.READY
        if not wish.question:  # the turn ended before it could be steered
            self.queued = self.steering + self.queued
            self.steering = []

    def is_asking(self) -> bool:
        return self.focus in (Focus.ASKING, Focus.ANSWERING)

    def reply(self, entry: Entry | None) -> None:
        self.wish.replies.put(entry)
        self.focus = Focus.BUSY

    def hand_out(self) -> None:
        """Gives the agent its next prompt, and lets a question take the keys if nobody is typing."""
        if self.focus is not Focus.BUSY and self.is_quitting:
            self.reply(None)
        elif self.focus is Focus.ASKING:
            is_at_rest = not self.draft.text and time.monotonic() > self.pressed_at + TYPING_PAUSE
            if is_at_rest or self.last_key is Key.ENTER:
                self.focus = Focus.ANSWERING
        elif self.focus is Focus.READY and self.queued:
            entry = self.queued.pop(0)
            shown = self.draft.unfolded(entry.text, as_labels=True)
            self.transcript.add_prose(block("cyan bold", shown, "> "), Entry)
            self.reply(entry._replace(text=self.draft.unfolded(entry.text)))
        elif self.focus is Focus.READY and self.draft.text and self.draft.text[0] not in "/!":
            self.on_typing()

    def press(self, key: Key, text: str) -> None:
        editor = self.answer if self.focus is Focus.ANSWERING else self.draft
        quits = (key is Key.CANCEL and self.last_key is key) or (key is Key.EOF and not editor.text)
        self.is_quitting |= quits
        self.last_key = key
        self.pressed_at = time.monotonic()
        self.hint = "Ctrl+C again quits" if key is Key.CANCEL else ""
        if quits or key in (Key.CANCEL, Key.ESCAPE):
            self.cancel()
        elif key is Key.ENTER:
            self.enter(editor)
        elif key is Key.TAB and self.focus is Focus.ASKING:
            self.focus = Focus.ANSWERING
        elif key is Key.REDRAW:
            editor.set("")
        else:
            editor.press(key, text, self.transcript.canvas.width - 2)

    def cancel(self) -> None:
        if self.focus is Focus.READY:
            return
        waiting = self.steering + self.queued
        self.draft.set(
            "\n".join(filter(None, [*(entry.text for entry in waiting), self.draft.text]))
        )
        self.draft.was_typed &= all(entry.was_typed for entry in waiting)
        self.steering = []
        self.queued = []
        self.focus = Focus.BUSY
        self.interrupt()

    def enter(self, editor: Editor) -> None:
        prompts = [entry for entry in self.queued if entry.is_prompt()]
        if prompts and not editor.text.strip():
            self.steering += prompts
            self.queued = [entry for entry in self.queued if entry not in prompts]
        elif editor is self.answer:
            self.submit_answer()
        elif editor.text.strip():
            self.queued.append(Entry(editor.text, editor.was_typed))
        editor.set("")

    def submit_answer(self) -> None:
        """Words that are none of the choices were meant for the draft, and go there."""
        question = self.wish.question or Question("")
        text = self.answer.unfolded(self.answer.text)
        if question.accepts(text.strip()):
            shown = f"{question.text} {'' if question.secret else text}"
            self.transcript.add_prose(block("dim", shown, "  "), Question, attached=True)
            self.reply(Entry(text.strip(), True))
        else:
            self.draft.set(self.draft.text + self.draft.folded(text))
            self.draft.was_typed &= self.answer.was_typed
            self.hint = "Answer with one of the letters, then Enter"

    def take_steering(self) -> list[str]:
        texts = [self.draft.unfolded(entry.text) for entry in self.steering]
        self.steering = []
        return texts

    def rows(self) -> list[Line]:
        canvas = self.transcript.canvas
        is_answering = self.focus is Focus.ANSWERING
        rows: list[Line] = []
        for label, entries in (("steering", self.steering), ("queued", self.queued)):
            shown = (self.draft.unfolded(entry.text, as_labels=True) for entry in entries)
            rows += [[("dim", f"{label}: {brief(text, canvas.width)}")] for text in shown]
        if self.wish.question and self.is_asking():
            rows += wrapped(
                [("yellow bold" if is_answering else "dim", self.wish.question.wording())],
                canvas.width,
            )
            if is_answering:
                rows += canvas.editor_rows(self.answer, "?", True, self.wish.question.secret)
        if self.draft.text or not is_answering:
            rows += canvas.editor_rows(self.draft, ">", not is_answering)
        return rows

    def footer(self, status: str) -> Line:
        if self.focus is Focus.ASKING and self.draft.text:
            return [("yellow", "  Tab to answer; your draft is kept")]
        offers = self.draft.cycle
        if not offers and self.draft.text.startswith("/"):
            offers = self.draft.complete(self.draft.text)
        if not self.draft.text and any(entry.is_prompt() for entry in self.queued):
            status = f"Enter again sends it now · {status}"
        offered = "  ".join(offer.split()[-1] for offer in offers[:20])
        return [("dim", f"  {self.hint or offered or status}")]


class Terminal:
    """The agent's thread posts events and wishes, and handles signals. The rest runs under `lock`."""

    def __init__(self) -> None:
        self.canvas = Canvas()
        self.transcript = Transcript(self.canvas)
        self.meter = Meter()
        self.desk = Desk(self.transcript, self.interrupt)
        self.keyboard = Keyboard(self.canvas.code.get)
        self.cooked = termios.tcgetattr(0)
        self.lock = threading.RLock()
        self.posts: queue.SimpleQueue[Event | Wish] = queue.SimpleQueue()
        self.bell = os.pipe()  # wakes the drawing thread
        self.is_rung = False
        self.is_closing = False
        self.interrupted_at = 0.0
        self.crash: Exception | None = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Every way out restores the terminal."""
        self.set_raw(True)
        signal.signal(signal.SIGWINCH, self.ring)
        signal.signal(signal.SIGCONT, self.wake_up)
        signal.signal(signal.SIGTSTP, self.suspend)
        thread = background(self.run)
        try:
            yield
        finally:
            try:
                self.is_closing = True
                self.ring()
                thread.join(5)
            finally:
                self.set_raw(False)
            if self.crash:
                raise self.crash

    def ring(self, *_: object) -> None:
        if not self.is_rung:
            self.is_rung = True
            os.write(self.bell[1], b".")

    def emit(self, event: Event | Wish) -> None:
        self.posts.put(event)
        self.ring()

    def wait_for(self, question: Question | None) -> Entry:
        wish = Wish(question, queue.SimpleQueue())
        self.emit(wish)
        entry = wish.replies.get()
        if entry is None:
            raise EOFError
        return entry

    def ask(self, question: Question) -> str:
        answer = self.wait_for(question).text
        self.meter.phase_began = time.monotonic()
        return answer

    def read_entry(self) -> Entry:
        return self.wait_for(None)

    def take_steering(self) -> list[str]:
        with self.lock:
            return self.desk.take_steering()

    def set_raw(self, raw: bool) -> None:
        mode: list[Any] = [*self.cooked[:6], list(self.cooked[6])]
        if raw:
            mode[0] &= ~(termios.ICRNL | termios.INLCR | termios.IXON)
            mode[3] &= ~(termios.ECHO | termios.ICANON | termios.ISIG | termios.IEXTEN)
            mode[6][termios.VMIN] = 1
            mode[6][termios.VTIME] = 0
        with contextlib.suppress(termios.error):  # the terminal may be gone
            termios.tcsetattr(0, termios.TCSANOW, mode)
        code = self.canvas.code  # the cursor, then bracketed paste
        put(sys.stdout, code["civis"] + "\x1b[?2004h" if raw else code["cnorm"] + "\x1b[?2004l")

    def suspend(self, *_: object) -> None:
        with self.lock:
            self.draw([])
            self.set_raw(False)
            signal.signal(signal.SIGTSTP, signal.SIG_DFL)
            os.kill(0, signal.SIGTSTP)  # the whole group, since the binary has a parent of its own
            signal.signal(signal.SIGTSTP, self.suspend)
            self.wake_up()

    def wake_up(self, *_: object) -> None:
        if not self.is_closing:
            self.set_raw(True)
            self.ring()

    def signal_agent(self, number: int) -> None:
        signal.pthread_kill(threading.main_thread().ident or 0, number)

    def interrupt(self) -> None:
        is_working = self.meter.phase or self.desk.wish.question or not self.desk.is_quitting
        is_acting_on_last = time.monotonic() < self.interrupted_at + 0.2
        if is_working and not is_acting_on_last:
            self.interrupted_at = time.monotonic()
            self.meter.enter("stopping")
            self.signal_agent(signal.SIGINT)

    def run(self) -> None:
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        try:
            while not self.is_closing:
                with self.lock:
                    self.update(decode)
                self.wait()
            self.take_posts()
            self.transcript.end_stream()
            self.draw([])
        except Exception as error:
            self.crash = None if isinstance(error, (OSError, EOFError)) else error  # or a hang-up
            self.signal_agent(signal.SIGTERM)

    def wait(self) -> None:
        """While something moves, frames come at a steady pace that only a key may hurry."""
        is_moving = self.desk.focus is Focus.ASKING or (
            self.desk.focus is Focus.BUSY and self.meter.phase
        )
        is_ticking = is_moving or self.keyboard.is_waiting()
        if not select.select([0], [], [], 0.02 if is_ticking else 0)[0]:
            select.select([0, self.bell[0]], [], [], 0.08 if is_ticking else None)

    def update(self, decode: Callable[[bytes], str]) -> None:
        self.canvas.measure()
        if select.select([self.bell[0]], [], [], 0)[0]:
            os.read(self.bell[0], 4096)
        self.is_rung = False
        self.take_posts()
        self.desk.hand_out()
        has_keys = select.select([0], [], [], 0)[0] and not self.is_closing
        for key, text in (
            self.keyboard.feed(decode(self.read_keys())) if has_keys else self.keyboard.lapse()
        ):
            self.press(key, text)
        self.transcript.flow()
        rows = (
            self.transcript.live_rows() + self.meter.rows(self.desk.is_asking()) + self.desk.rows()
        )
        self.draw([*rows, self.desk.footer(self.meter.status())])
        if self.is_closing:
            self.ring()

    def take_posts(self) -> None:
        for _ in range(self.posts.qsize()):
            post = self.posts.get()
            if isinstance(post, Wish):
                self.desk.take(post)
                self.interrupted_at = 0
                if not post.question:
                    self.meter.rest()
            else:
                self.transcript.take(post)
                self.meter.take(post)

    def read_keys(self) -> bytes:
        data = more = os.read(0, 1 << 16)
        if not data:
            raise EOFError
        while more and 64 < len(data) < MIB and select.select([0], [], [], 0.005)[0]:
            more = os.read(0, 1 << 16)  # the rest of a paste
            data += more
        return data

    def press(self, key: Key, text: str) -> None:
        if key is Key.SUSPEND:
            return self.signal_agent(signal.SIGTSTP)
        if key is Key.REDRAW and not self.desk.is_asking():  # what is asked about stays
            put(sys.stdout, self.canvas.code["clear"])
        self.desk.press(key, text)
        self.desk.hand_out()

    def draw(self, live: list[Line]) -> None:
        self.canvas.draw(self.transcript.finished, live)
        self.transcript.finished = []


# ==== 31 Conversation ====
# The interactive session on either front end: prompts, commands and the choice of a model.

OPENROUTER_URL = "https://openrouter.ai/api/v1"
SERVER_MENU = """\
  1  Try again. No server yet? Install Ollama, then: ollama pull {}
  2  Use OpenRouter, with an API key
  3  Use a server at another address (llama.cpp, LM Studio, vLLM)"""
KEY_HELP = """\
!COMMAND                    run it; the model sees it with the next prompt

Enter sends. During a turn it queues, and a second Enter steers that turn.
Alt+Enter or Ctrl+J: a new line. Tab completes commands and paths.
Up and Down recall prompts. Ctrl+L clears the prompt.
Esc or Ctrl+C cancels the turn. Ctrl+C again, or Ctrl+D, quits."""
Front = Union[Plain, Terminal]


def guarded(front: Front, action: Callable[[], object]) -> None:
    try:
        action()
    except Denied:
        front.emit(Info("Not run."))
    except (Failure, OSError) as error:
        front.emit(Notice(cause(error)))
    except KeyboardInterrupt:
        front.emit(Info("cancelled"))


def choose(front: Front, what: str, names: list[str], query: str = "") -> str:
    """One of `names`, by search and number; "" if the user chooses none."""
    while True:
        found = [
            name for name in names if all(word in name.lower() for word in query.lower().split())
        ]
        if query in names:
            return query
        if query and len(found) == 1:
            return found[0]
        numbered = {str(number): name for number, name in enumerate(found[:20], 1)}
        rows = [f"{number:>3}  {name}" for number, name in numbered.items()]
        if len(found) > 20:
            rows.append(f"     … and {len(found) - 20} more")
        front.emit(Info("\n".join(rows) or f"No {what} matches '{brief(query, 40)}'."))
        query = front.ask(
            Question(f"Which {what}? Type its number, or words to search; Enter alone picks none:")
        )
        if not query or query in numbered:
            return numbered.get(query, "")


def path_completions(text: str, project: Path) -> list[str]:
    """The text with its last word made into each path that starts with it."""
    word = text.replace("\n", " ").rpartition(" ")[2].lstrip("`'\"(@!")
    folder, start = os.path.split(word)
    with contextlib.suppress(OSError, ValueError):
        entries = os.scandir(project / os.path.expanduser(folder)) if word else ()
        names = [
            entry.name + "/" * entry.is_dir() for entry in entries if entry.name.startswith(start)
        ]
        return [text + name[len(start) :] for name in sorted(names) if start or name[0] != "."]
    return []


def session_label(path: Path, session_id: str, places: Places) -> str:
    """Its date, last verdict and first prompt, from as few records as will do."""
    session = Session(places, "", ignore)
    with path.open("rb") as file:
        for line in file:
            if not session.title or line.startswith(
                (b'{"type": "verdict"', b'{"type": "step", "author": "user"')
            ):
                with contextlib.suppress(*DAMAGE):
                    session.apply(parse_json(line))
    date = time.strftime("%Y-%m-%d %H:%M", time.localtime(path.stat().st_mtime))
    status = pick(str, session.verdict, "status") or "cut short"
    return session.title and f"{date}  {session_id[-4:]}  {status:10}  {brief(session.title, 38)}"


class Chooser:
    """Selects and saves profiles and models, and helps with the first run."""

    def __init__(self, agent: Agent, front: Front) -> None:
        self.agent = agent
        self.front = front

    def reload(self) -> None:
        """An edited profile takes effect at once. If the file is broken, the running settings stay."""
        profile = self.agent.server.profile
        config = Config(self.agent.places)
        old = self.agent.config.profiles.get(profile.name, {})
        new = config.profiles.get(profile.name, old)
        if new != old:
            self.agent.use(
                profile.name, profile.model if new.get("llm") == old.get("llm") else "", config
            )
            self.agent.context.show_gauge()
        self.agent.config = config

    def probe(self, offer_help: bool = False) -> None:
        """Tries the profile in the background. Trouble that shows at once can be put right."""
        server = self.agent.server
        self.agent.context.show_gauge()
        is_first_run = offer_help and self.agent.config.is_new
        if is_first_run:
            self.front.emit(Phase("asking the server"))
        thread = background(lambda: guarded(self.front, server.probe))
        thread.join(0 if server.profile.key else 30 if is_first_run else 1)
        if not offer_help or not sys.stdin.isatty() or server.profile.key or thread.is_alive():
            return
        if server.health is Health.DOWN:
            self.offer_servers()
        elif server.health is Health.LACKS_MODEL and server.models:
            self.offer_models()

    def offer_models(self) -> None:
        """The choice is saved, unless the model or the server was named from outside the file."""
        config = self.agent.config
        name, missing = self.agent.server.profile[:2]
        if model := choose(self.front, "model", self.agent.server.models):
            if config.profiles[name].get("llm") == missing and (
                config.is_new or not self.agent.first_choice.url
            ):
                guarded(
                    self.front,
                    lambda: self.save(config.source(name), ["models", name, "llm"], model),
                )
            self.switch(name, model)

    def offer_servers(self) -> None:
        while True:
            self.front.emit(Info(SERVER_MENU.format(self.agent.server.profile.model)))
            number = self.front.ask(Question("Type a number; Enter alone skips this:"))
            if number == "1":
                return self.probe(offer_help=True)
            if number not in ("2", "3"):
                return
            name = "openrouter" if number == "2" else "server"
            fields = self.openrouter_fields() if number == "2" else self.server_fields()
            try:
                if all(fields.values()) and (model := self.try_server(name, fields)):
                    self.agent.first_choice = Choice(name)  # CODEHAMR_URL no longer holds
                    return self.switch(self.make_default(name, {"llm": model, **fields}))
            except Failure as error:
                self.front.emit(Notice(str(error).rpartition(f"profile '{name}': ")[2]))

    def openrouter_fields(self) -> Json:
        key = "${OPENROUTER_API_KEY}" if os.environ.get("OPENROUTER_API_KEY") else ""
        key = key or self.front.ask(Question("Your OpenRouter key (hidden):", secret=True))
        return {"url": OPENROUTER_URL, "key": key}

    def server_fields(self) -> Json:
        url = self.front.ask(Question("Its address, such as http://localhost:8080:"))
        return {"url": url if "://" in url else f"http://{url}"}

    def try_server(self, name: str, fields: Json) -> str:
        """The model that the user picks there. A key must work before it is saved."""
        trial = Config(self.agent.places)
        trial.profiles = {name: {"llm": "none", **fields}}
        server = Server(trial.profile(Choice(name), None))
        try:
            server.list_models()
            model = choose(self.front, "model", server.models)
            if model and "key" in fields:
                Server(server.profile._replace(model=model)).touch({}, [message("user", "hi")])
        except ServerError as error:
            raise Failure(f"{server.root} did not work: {error}") from None
        return model

    def save(self, path: Path, keys: list[str], value: Any) -> None:
        self.agent.config.save(path, keys, value)
        self.agent.config = Config(self.agent.places)

    def make_default(self, wanted: str, fields: Json) -> str:
        """Saves a profile in the user's folder and makes it active there and here. It replaces none."""
        places = self.agent.places
        layers = {
            places.user_config: self.agent.config.user.get("models", {}),
            places.project_config: self.agent.config.project.get("models", {}),
        }

        def is_free(name: str) -> bool:
            others = (profiles.get(name, fields) for profiles in layers.values())
            return all(other | {"llm": ""} == fields | {"llm": ""} for other in others)

        numbered = (f"{wanted}-{number}" for number in itertools.count(2))
        name = next(filter(is_free, itertools.chain([wanted], numbered)))
        for path, profiles in layers.items():
            if name in profiles:
                self.save(path, ["models", name, "llm"], fields["llm"])
            elif path == places.user_config:
                self.save(path, ["models", name], fields)
            if path.exists():
                self.save(path, ["active"], name)
        self.front.emit(Info(f"Saved as your default: profile {name} in {places.user_config}"))
        return name

    def switch(self, name: str, model: str = "") -> None:
        self.agent.use(name, model, self.agent.config)
        self.front.emit(Info(f"Now using {self.agent.server.identity}."))
        self.probe()

    def models(self, argument: str) -> None:
        config = self.agent.config
        profile = self.agent.server.profile
        if argument == "--default":
            # The user's folder is trusted, so the file's own url must be too.
            saved = self.agent.server_for(Choice(profile.name), config).profile
            chosen = {} if saved.model == profile.model else {"llm": profile.model}
            self.make_default(profile.name, config.profiles[profile.name] | chosen)
        elif argument:
            self.switch(argument)
            self.save(self.agent.places.project_config, ["active"], argument)
        else:
            first = self.agent.first_choice
            width = max(map(len, config.profiles), default=0)
            for name, fields in config.profiles.items():
                mark = "*" if name == profile.name else " "
                url = first.url if name == first.name and first.url else fields.get("url")
                self.front.emit(Info(f"{mark} {name:{width}}  {fields.get('llm')}  {url}"))

    def model(self, query: str) -> None:
        server = self.agent.server
        self.front.emit(Phase("asking the server"))
        try:
            server.list_models()
        except ServerError as error:
            raise Failure(server.advice(error)) from None
        if model := choose(self.front, "model", server.models, query):
            self.switch(server.profile.name, model)


class SlashCommand(NamedTuple):
    run: Callable[[str], None]
    usage: str
    purpose: str
    needs_full_name: bool = False  # nothing is erased on a guess


class Conversation:
    def __init__(self, agent: Agent, front: Front) -> None:
        self.agent = agent
        self.front = front
        self.chooser = Chooser(agent, front)
        self.warmed: Context | None = None  # whose conversation the server has been given to read
        self.was_cancelled = False
        self.commands = {
            "/diff": SlashCommand(self.diff, "", "show what the last turn that changed files did"),
            "/undo": SlashCommand(self.undo, "", "take that turn back", needs_full_name=True),
            "/resume": SlashCommand(self.resume, "[QUERY]", "continue an earlier session"),
            "/models": SlashCommand(
                self.chooser.models,
                "[NAME | --default]",
                "list profiles, select one, or set your default",
            ),
            "/model": SlashCommand(
                self.chooser.model, "[QUERY]", "pick one of the server's models for this session"
            ),
            "/clear": SlashCommand(
                self.clear,
                "",
                "forget the conversation and the prompt history",
                needs_full_name=True,
            ),
            "/cost": SlashCommand(self.cost, "", "show tokens and cost so far"),
            "/help": SlashCommand(self.help, "", "show commands and keys"),
            "/exit": SlashCommand(self.exit, "", "quit"),
        }
        entries = itertools.chain(*map(json_lines, agent.places.private_files("history")))
        self.history = [entry for entry in entries if isinstance(entry, str)]
        if isinstance(front, Terminal):
            front.desk.draft.history = self.history
            front.desk.draft.complete = self.completions
            front.desk.on_typing = self.warm

    def say(self, text: str) -> None:
        self.front.emit(Info(text))

    def run(self, prompt: str) -> None:
        guarded(self.front, lambda: self.begin(prompt))
        while True:
            try:
                entry = self.front.read_entry()
                self.was_cancelled = False
                guarded(self.front, functools.partial(self.handle, entry))
            except KeyboardInterrupt:  # the terminal counts its own Ctrl+C
                if self.was_cancelled and isinstance(self.front, Plain):
                    return
                self.was_cancelled = True
                self.say("\nCtrl+C again quits" if isinstance(self.front, Plain) else "cancelled")

    def begin(self, prompt: str) -> None:
        self.say(
            f"codehamr {VERSION} in {self.agent.places.project}\n/help lists commands and keys."
        )
        self.recap()
        self.chooser.probe(offer_help=True)
        if prompt:
            self.front.emit(Steering(prompt))  # which looks like a prompt that was typed
            self.handle(Entry(prompt, was_typed=False))

    def recap(self) -> None:
        """Shows how a resumed session ended."""
        session = self.agent.session
        if not session.steps:
            return
        self.front.emit(
            Steering(brief(typed_part(latest_prompt(session.steps).items[0]["content"]), 400))
        )
        if session.steps[-1].role == "assistant":
            self.say(brief(session.steps[-1].items[-1]["content"], 400))
        with contextlib.suppress(*DAMAGE):  # none, or damaged
            fields = {
                key: value for key, value in session.verdict.items() if key in Verdict._fields
            }
            verdict = Verdict(**fields)._replace(status=Status(fields["status"]))
            put_lines(io.StringIO(), verdict_lines(verdict))  # a trial, away from the screen
            self.front.emit(verdict)

    def handle(self, entry: Entry) -> None:
        line = entry.text.strip()
        if line == "!":
            raise Failure("Type a command after the !")
        if not line:
            return
        if entry.was_typed or not entry.shell_line():  # or recalling it would count as typing it
            self.remember(entry.text)
        if entry.shell_line():
            self.agent.run_users_command(entry.shell_line(), entry.was_typed)
        elif entry.slash_word():
            command = self.command_named(entry.slash_word(), line)
            guarded(self.front, self.chooser.reload)
            command.run(line.partition(" ")[2].strip())
        else:
            self.warmed = None
            verdict = self.agent.turn(entry.text, self.front.take_steering)
            self.was_cancelled = verdict.status is Status.CANCELLED

    def remember(self, text: str) -> None:
        if self.history[-1:] != [text]:
            self.history.append(text)
            with contextlib.suppress(OSError):
                self.agent.places.append(
                    self.agent.places.private_folder / "history", json.dumps(text)
                )

    def command_named(self, word: str, line: str) -> SlashCommand:
        names = [word] if word in self.commands else self.command_completions(word)
        if len(names) != 1 or (
            self.commands[names[0]].needs_full_name and line.lower() != names[0]
        ):
            raise Failure(
                f"There is no command {brief(line, 40)}. Commands: {', '.join(self.commands)}."
            )
        return self.commands[names[0]]

    def command_completions(self, text: str) -> list[str]:
        choices = list(self.commands)
        if " " in text:
            choices = [f"/models {name}" for name in (*self.agent.config.profiles, "--default")]
            choices += [f"/model {name}" for name in self.agent.server.models]
        return [choice for choice in choices if choice.startswith(text)]

    def completions(self, text: str) -> list[str]:
        is_command = text == "/" or text.partition(" ")[0] in self.commands
        paths = [] if is_command else path_completions(text, self.agent.places.project)
        return (self.command_completions(text) if text.startswith("/") else []) or paths

    def warm(self) -> None:
        """While the user types a prompt, a local server reads all that will come before it."""
        context = self.agent.context

        def prefill() -> None:
            with contextlib.suppress(Failure):
                context.server.survey(
                    lambda event: self.agent.emit(event) if isinstance(event, Notice) else None
                )
                if self.warmed is context:  # or the turn itself has begun
                    context.show_gauge()
                    context.warm()

        if self.warmed is not context and not context.server.profile.key:
            self.warmed = context
            background(prefill)

    def diff(self, _: str) -> None:
        watcher = self.agent.watcher
        for name, before, after in sorted(self.agent.history.latest().changes.values()):
            rows = watcher.diff(Change(name, before, after))
            what = "created" if not before else "removed" if not after else "changed"
            remark = ", binary or not kept" if rows is None else ""
            self.say(f"{watcher.shown([name])[0]} ({what}{remark})")
            self.front.emit(Diff(rows or [], asks=True))

    def undo(self, _: str) -> None:
        undone = self.agent.undo()
        self.say(
            f"Undone: {some(undone.restored, 50)}." if undone.restored else "Nothing was undone."
        )
        if undone.left:
            self.front.emit(Notice("Left alone:\n" + "\n".join(undone.left)))
        copies = {"replaced": "What this replaced", "earlier": "What could not be put back"}
        for folder, what in copies.items():
            if (undone.aside / folder).exists():
                self.say(f"{what} is kept for {KEEP_DAYS} days in {undone.aside / folder}")

    def resume(self, query: str) -> None:
        places = self.agent.places
        files = session_files(places)
        files.pop(self.agent.session.id, None)
        ids = {session_label(path, name, places): name for name, path in files.items()}
        ids.pop("", None)
        if not ids:
            raise Failure("This project has no other session.")
        chosen = query
        if query not in files:
            chosen = ids.get(choose(self.front, "session", list(ids), query), "")
        if chosen:
            self.agent.open(load_session(places, chosen, self.agent.emit))
            self.recap()
            self.agent.context.show_gauge()

    def clear(self, _: str) -> None:
        self.agent.open(self.agent.new_session())
        self.agent.session.record({"type": "cleared"})  # or --resume would bring the old one
        self.agent.context.show_gauge()
        self.history.clear()
        for path in self.agent.places.private_files("history"):
            self.agent.places.save(path, "")
        self.say("The conversation and the prompt history are cleared.")

    def cost(self, _: str) -> None:
        totals = self.agent.session.totals
        cost = totals["cost"]
        billed = f"{dollars(cost)} billed" if cost else "the server has reported no cost"
        self.say(
            f"{totals['input_tokens']:,} tokens in, {totals['output_tokens']:,} out; {billed}."
        )

    def help(self, _: str) -> None:
        rows = [f"{name + ' ' + it.usage:28}{it.purpose}" for name, it in self.commands.items()]
        self.say("\n".join([*rows, KEY_HELP]))

    def exit(self, _: str) -> NoReturn:
        raise EOFError


# ==== 32 Main ====
# Arguments, signals and the exit status.

MAX_PROMPT_BYTES = 16 * MIB  # four times what the largest windows hold
EXIT_STATUS = {Status.ERROR: 1, Status.UNVERIFIED: 3, Status.CANCELLED: 130}  # otherwise 0
LATE_IMPORTS = word_set("""subprocess shutil tempfile difflib getopt getpass hashlib urllib.request
    encodings.idna encodings.utf_8_sig""")


def piped_input() -> str:
    done = threading.Event()

    def remind() -> None:
        if not done.wait(2):
            put(
                sys.stderr,
                "codehamr: waiting for piped input to end. If there is none, add </dev/null\n",
            )

    background(remind)
    data = sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1)
    done.set()
    if len(data) > MAX_PROMPT_BYTES:
        raise Failure(
            f"The piped input is over the limit of {MAX_PROMPT_BYTES // MIB} MiB. Name a file instead."
        )
    return data.decode("utf-8-sig", "replace")


def refuse_usage(problem: str) -> NoReturn:
    if "--json" in sys.argv:
        put(sys.stdout, json.dumps(as_json(Verdict(Status.ERROR, problem))) + "\n")
    put(sys.stderr, f"codehamr: {printable(problem)}; see codehamr --help\n")
    sys.exit(2)


def argument_parser() -> argparse.ArgumentParser:
    purpose = 'A terminal coding agent that cannot say "done" without a receipt.'
    parser = argparse.ArgumentParser("codehamr", None, purpose, add_help=False, allow_abbrev=False)
    parser.error = refuse_usage  # type: ignore[method-assign,assignment]
    group = parser.add_argument_group("arguments")  # the parser's own would load colours at once
    add = group.add_argument
    add("prompt", nargs="*", metavar="PROMPT", help="the first prompt")
    add("-p", "--print", action="store_true", help="run one turn; piped input joins the prompt")
    add("--json", action="store_true", help="with -p: one JSON event a line, the verdict last")
    add("--check", default="", metavar="CMD", help='the command that defines "done"')
    add("--model", metavar="NAME", help="a profile or a model, for this run")
    either = group.add_mutually_exclusive_group().add_argument
    either("--resume", action="store_true", help="continue this project's most recent session")
    either("--session", metavar="ID", help="continue that session")
    either = group.add_mutually_exclusive_group().add_argument
    either("--yolo", action="store_true", help="approve everything")
    either("--readonly", action="store_true", help="allow only reading")
    add("--max-steps", type=int, default=300, metavar="N", help="stop a turn after N steps (300)")
    add("--update", action="store_true", help="replace this program with the latest release")
    add("--version", action="version", version=f"codehamr {VERSION}", help="show the version")
    add("-h", "--help", action="help", help="show this help")
    return parser


def parse_options() -> Options:
    given = argument_parser().parse_args()
    if given.json and not given.print:
        refuse_usage("--json needs -p")
    if given.max_steps < 1:
        refuse_usage("--max-steps must be at least 1")
    prompt = " ".join(given.prompt)
    if given.print and sys.stdin and not sys.stdin.isatty():
        prompt = f"{prompt}\n\n{piped_input()}".strip("\n")
    if given.print and not prompt.strip():
        refuse_usage("-p needs a prompt, as an argument or piped in")
    mode = Mode.YOLO if given.yolo or os.environ.get("CODEHAMR_YOLO") == "1" else Mode.ASK
    return Options(
        prompt=prompt,
        headless=given.print,
        check=given.check,
        model=given.model or os.environ.get("CODEHAMR_MODEL", ""),
        resume="" if given.resume else given.session,
        mode=Mode.READONLY if given.readonly else mode,
        max_steps=given.max_steps,
        update=given.update,
    )


def end_with_launcher() -> None:
    """The binary is a child of the launcher that unpacked it, which cannot pass SIGKILL on."""
    launcher = os.getppid()
    while os.getppid() == launcher:
        time.sleep(0.05)
    os._exit(137)


def prepare_process() -> None:
    gc.set_threshold(100_000)  # a scan makes a tuple for each file, and none of them is garbage
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass  # a closed standard stream must not lend a pipe its number
    os.close(spare)
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")
    if FROZEN:
        background(end_with_launcher)
        # Children get the user's environment, not the bundle's.
        for name in [
            name for name in os.environ if name.startswith("_PYI_") or name == "LD_LIBRARY_PATH"
        ]:
            del os.environ[name]
        if "LD_LIBRARY_PATH_ORIG" in os.environ:
            os.environ["LD_LIBRARY_PATH"] = os.environ.pop("LD_LIBRARY_PATH_ORIG")
        if sys.platform == "win32":
            import ctypes

            ctypes.windll.kernel32.SetDllDirectoryW(None)


def handle_signals(front: Front | Headless) -> None:
    last = 0.0

    def stop(number: int, _: object) -> None:
        nonlocal last
        if number != signal.SIGINT and not isinstance(front, Headless):
            raise SystemExit(128 + number)
        may_be_echo = FROZEN and not isinstance(front, Terminal)  # the binary gets one Ctrl+C twice
        if not may_be_echo or time.monotonic() > last + 0.1:
            last = time.monotonic()
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, stop)
    for number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, stop)


def start_agent(options: Options, front: Front | Headless) -> Agent:
    if FROZEN:  # once a binary is replaced, it can import nothing more
        for name in LATE_IMPORTS:
            __import__(name)
    try:
        import yaml  # noqa: F401
    except ImportError:
        raise Failure(
            f"codehamr needs PyYAML. Install it with: {sys.executable} -m pip install PyYAML"
        ) from None
    return Agent(options, front.emit, front.ask)


def announce_update(places: Places, emit: Emit) -> None:
    cache = places.user_folder / "latest-version"
    with contextlib.suppress(Failure, OSError, ValueError):
        if not cache.exists() or time.time() - cache.stat().st_mtime > 86_400:
            places.save(cache, places.read(cache))  # a look that fails counts too
            places.save(cache, latest_version())
        if is_newer(version := places.read(cache).strip()):
            emit(Notice(f"codehamr {version} is out. Get it with: codehamr --update"))


def jobs_notice(agent: Agent) -> list[Notice]:
    jobs = agent.gate.background_jobs()
    return [Notice(f"Still running in the background: {some(jobs, 20)}")] if jobs else []


def converse(options: Options) -> None:
    front: Front = Plain()
    if os.isatty(0) and os.isatty(1) and os.environ.get("TERM") != "dumb":
        with contextlib.suppress(ImportError):
            front = Terminal()
    handle_signals(front)
    with front.running() if isinstance(front, Terminal) else contextlib.nullcontext():
        agent = start_agent(options, front)
        if RELEASES_URL and os.environ.get("CODEHAMR_NO_UPDATE_CHECK") != "1":
            background(lambda: announce_update(agent.places, front.emit))
        with contextlib.suppress(EOFError, KeyboardInterrupt):  # the user quit
            Conversation(agent, front).run(options.prompt)
        for notice in jobs_notice(agent):
            front.emit(notice)
        if agent.session.steps and agent.session.can_save:
            front.emit(Info(f"Continue this session with: codehamr --session {agent.session.id}"))


def run(headless: Headless) -> int:
    try:
        options = parse_options()
        handle_signals(headless)
        if options.update:
            put(sys.stdout, update() + "\n")
            return 0
        if not options.headless:
            converse(options)
            return 0
        agent = start_agent(options, headless)
        verdict = agent.turn(options.prompt)
        for notice in jobs_notice(agent):
            put_lines(sys.stderr, event_lines(notice))  # on stdout, the verdict stays last
        return EXIT_STATUS.get(verdict.status, 0)
    except KeyboardInterrupt:
        verdict = Verdict(Status.CANCELLED)
    except (Failure, OSError) as error:
        verdict = Verdict(Status.ERROR, cause(error))
    except Exception as error:
        verdict = Verdict(Status.ERROR, f"A bug in codehamr: {error!r}")
    headless.emit(verdict)
    return EXIT_STATUS[verdict.status]


def main() -> NoReturn:
    prepare_process()
    headless = Headless("--json" in sys.argv)
    status = run(headless)
    if not headless.delivered:
        put(sys.stderr, "codehamr: the result could not be written to stdout.\n")
        status = status or 1
    os._exit(status)  # all is flushed, and no thread is worth waiting for


if __name__ == "__main__":
    main()
