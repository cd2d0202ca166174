"""Runs the real program in a pseudo-terminal, under a small job-control shell, and shows what an emulator shows.

A read can end in the middle of a frame, so tests wait for what they expect. To show that something is absent, they
first wait for something that comes after it, or quit and look at what is left.
"""

import contextlib
import functools
import json
import os
import re
import select
import shlex
import signal
import struct
import subprocess
import sys
import threading
import time

import pyte
import pytest

from project import PROGRAM
from server import Reply, frames, say

fcntl = pytest.importorskip("fcntl")
termios = pytest.importorskip("termios")

UP, DOWN, RIGHT, LEFT, HOME, END = (f"\x1b[{letter}" for letter in "ABCDHF")
ENTER, TAB, BACKSPACE, DELETE, ESCAPE = "\r", "\t", "\x7f", "\x1b[3~", "\x1b"
BRACKETED_PASTE = 2004 << 5  # pyte's number for the private mode
VERDICT = re.compile(r"(?m)^ ?\S (VERIFIED|UNVERIFIED|ERROR|docs|unchanged|cancelled)\b")
MARKERS = (">", "?")  # before the first row of a draft, and of an answer
PATIENCE = 20

# Unlike a real shell it never mends the terminal's modes, so the tests see them as the program left them.
SHELL = """
import fcntl, os, signal, sys, termios
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
signal.signal(signal.SIGTTOU, signal.SIG_IGN)
if not (job := os.fork()):
    os.setpgid(0, 0)
    os.tcsetpgrp(0, os.getpid())
    for number in (signal.SIGTTOU, signal.SIGTTIN, signal.SIGTSTP, signal.SIGHUP, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    print(f"[job {os.getpid()}]", flush=True)
    os.execvp(sys.argv[1], sys.argv[1:])
while True:
    status = os.waitpid(job, os.WUNTRACED)[1]
    os.tcsetpgrp(0, os.getpgrp())
    if not os.WIFSTOPPED(status):
        break
    print("[stopped]", flush=True)
    os.read(0, 100)
    os.tcsetpgrp(0, job)
    os.killpg(job, signal.SIGCONT)
print(f"[exit {os.waitstatus_to_exitcode(status)}]", flush=True)
while os.read(0, 4096):
    pass
"""


def ctrl(letter):
    return chr(ord(letter.upper()) - 64)


def alt(key):
    return ESCAPE + key


def pasted(text):
    """As a terminal sends it: between markers, with a carriage return for each line break."""
    return "\x1b[200~" + text.replace("\n", "\r") + "\x1b[201~"


def held(*items, after=None, **usage):
    """A reply and the Event that it waits for: after so many stream events, or else before even its headers."""
    release, events = threading.Event(), frames(*items or [say("Late answer.")], **usage)
    if after is None:
        return Reply(events, hold=release), release
    return Reply([*events[:after], release, *events[after:]]), release


def prompts(request):
    """What the user said in a request."""
    return [item["content"] for item in request["input"] if item.get("role") == "user"]


def posted(server):
    """Every inference request, with the probes and warm-ups."""
    return [json.loads(hit.body) for hit in server.hits if hit.path.endswith("/responses")]


def offer(server, *models):
    server.pages["/v1/models"] = {"data": [{"id": model} for model in models]}


def text_of(cells):
    return "".join(cell.data for cell in cells).rstrip()


class Emulator(pyte.Screen):
    """Adds what pyte lacks: scrollback, faint text (kept as italics), and rewrapping when the window narrows."""

    def __init__(self, columns, lines):
        self.scrollback = []
        super().__init__(columns, lines)

    def row(self, y):
        cells = [self.buffer[y][x] for x in range(max(self.buffer[y], default=-1) + 1)]
        while cells and cells[-1].data == " " and not cells[-1].reverse:
            cells.pop()
        return cells

    def rows(self):
        rows = [self.row(y) for y in range(self.lines)]
        while len(rows) > self.cursor.y + 1 and not rows[-1]:
            rows.pop()
        return rows

    def index(self):
        if self.cursor.y == self.lines - 1:
            self.scrollback.append(self.row(0))
        super().index()

    def select_graphic_rendition(self, *codes, **options):
        super().select_graphic_rendition(*[3 if code == 2 else code for code in codes], **options)

    def rewrap(self, columns, lines):
        rows, cursor_row = [], 0
        for y, cells in enumerate(self.rows()):
            cursor_row = len(rows) if y == self.cursor.y else cursor_row
            rows += [cells[start : start + columns] for start in range(0, len(cells) or 1, columns)]
        top = min(max(len(rows) - lines, 0), cursor_row)
        self.scrollback += rows[:top]
        self.buffer.clear()
        self.columns, self.lines = columns, lines
        for y, cells in enumerate(rows[top : top + lines]):
            self.buffer[y].update(enumerate(cells))
        self.cursor.y, self.cursor.x = cursor_row - top, min(self.cursor.x, columns - 1)


class Screen:
    """Use as a context manager. It starts the program and, unless `ready` names other text, waits for its editor."""

    def __init__(self, project, *steps, flags="", columns=100, lines=30, ready=None, program=PROGRAM, **variables):
        if steps:
            project.server.script(*steps)
        self.ready, self.raw = ready, b""
        self.emulator = Emulator(columns, lines)
        self.stream = pyte.ByteStream(self.emulator)
        self.master, self.slave = os.openpty()
        os.set_blocking(self.master, False)
        self.resize(columns, lines)
        self.first_modes = self.modes
        self.shell = subprocess.Popen(
            [sys.executable, "-ISc", SHELL, *program, *shlex.split(flags)],
            cwd=project.dir,
            env={**project.env, "TERM": "xterm-256color", **variables},
            start_new_session=True,
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.slave),
        )

    def __enter__(self):
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self.pid = int(self.until(lambda: re.search(rb"\[job (\d+)]", self.raw))[1])
            if self.ready is None:
                self.until(lambda: self.draft == "|" and "/help" in self.text.replace("\n", "") and self.status_row)
            else:
                self.see(self.ready)
            on_failure.pop_all()
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        """Asks first, so that the program ends the commands it started."""
        for number in (signal.SIGTERM, signal.SIGKILL):
            if hasattr(self, "pid") and self.exit_status is None:
                with contextlib.suppress(OSError, AssertionError):
                    os.killpg(self.pid, number)
                    self.until(lambda: self.exit_status is not None, seconds=5)
        os.close(self.master)
        os.close(self.slave)
        self.shell.kill()
        self.shell.wait()

    # What the user does.

    def send(self, *keys):
        data = memoryview(b"".join(key if isinstance(key, bytes) else key.encode() for key in keys))
        deadline = time.monotonic() + PATIENCE
        while data:
            assert time.monotonic() < deadline, f"the program stopped reading keys\n{self.text}"
            readable, writable, _ = select.select([self.master], [self.master], [], 0.1)
            if readable:
                self.read(0)
            if writable:
                with contextlib.suppress(BlockingIOError):
                    data = data[os.write(self.master, data[:65536]) :]

    def type(self, text):
        """Types one line into an empty editor."""
        self.send(text)
        self.see_draft(f"{text}|")

    def enter(self, text):
        """Returns once the editor has taken the line, because keys that arrive with it would make it a paste."""
        self.type(text)
        self.send(ENTER)
        self.until(lambda: self.draft not in (None, f"{text}|") or self.exit_status is not None)

    def turn(self, prompt):
        """Sends a prompt and returns the word of its verdict."""
        before = len(self.verdicts)
        self.enter(prompt)
        return self.see_verdict(before + 1)

    def answer(self, question, text):
        self.see_question(question)
        self.enter(text)

    def resize(self, columns, lines):
        self.read(0)
        self.emulator.rewrap(columns, lines)
        self.forget_view()
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))

    def quit(self):
        """Leaves by Ctrl+D, and returns the text that stays in the terminal."""
        self.see_draft("|")
        self.send(ctrl("d"))
        assert self.see_exit() == 0, self.text
        assert "Traceback" not in self.text
        return self.text

    # What the user sees.

    def read(self, seconds):
        while select.select([self.master], [], [], seconds)[0]:
            data, seconds = os.read(self.master, 1 << 16), 0
            self.raw += data
            self.stream.feed(data)
            self.forget_view()
            if len(data) < 1024:
                return

    def forget_view(self):
        """Waiting looks at the screen many times for each change, so what is worked out is kept."""
        for name in ("cells", "text", "window", "draft"):
            vars(self).pop(name, None)

    @functools.cached_property
    def cells(self):
        return self.emulator.scrollback + self.emulator.rows()

    @functools.cached_property
    def text(self):
        """The scrollback, then the window."""
        return "\n".join(map(text_of, self.cells))

    @functools.cached_property
    def window(self):
        return [text_of(cells) for cells in self.emulator.rows()]

    @property
    def live(self):
        """The rows that are redrawn, as one line. Between frames, the real cursor rests on the first of them."""
        return " ".join(self.window[self.emulator.cursor.y :])

    @property
    def status_row(self):
        return self.window[-1]

    @functools.cached_property
    def draft(self):
        """The rows of the editor that has the keys, with `|` before its cursor; None if there is no such editor."""
        rows = self.emulator.rows()[:-1]
        cursor = next((y for y in reversed(range(len(rows))) if any(cell.reverse for cell in rows[y])), None)
        if cursor is None:
            return None
        first = last = cursor
        while first > self.emulator.cursor.y and not text_of(rows[first]).startswith(MARKERS):
            first -= 1
        while last + 1 < len(rows) and not text_of(rows[last + 1]).startswith(MARKERS):
            last += 1
        if first < self.emulator.cursor.y:  # what is above the real cursor is finished, such as a verdict's badge
            return None
        drawn = [
            "".join("|" * (c.reverse and bool(c.data)) + c.data for c in row[2:]) for row in rows[first : last + 1]
        ]
        return "\n".join(row.rstrip() for row in drawn)

    @property
    def verdicts(self):
        return VERDICT.findall(self.text)

    @property
    def exit_status(self):
        found = re.search(rb"\[exit (-?\d+)]\r*\n", self.raw[-4096:])
        return int(found[1]) if found else None

    @property
    def modes(self):
        modes = termios.tcgetattr(self.slave)
        modes[3] &= ~getattr(termios, "PENDIN", 0)  # the kernel's own flag on macOS
        return modes

    def style(self, text):
        """The first cell of the last place where `text` stands. Only for rows without wide characters."""
        return next(row[text_of(row).index(text)] for row in reversed(self.cells) if text in text_of(row))

    def assert_restored(self):
        emulator = self.emulator
        assert self.modes == self.first_modes
        assert not emulator.cursor.hidden
        assert BRACKETED_PASTE not in emulator.mode
        assert pyte.modes.DECAWM in emulator.mode
        assert emulator.cursor.attrs == emulator.default_char

    # Waiting.

    def until(self, condition, what="the awaited condition", seconds=PATIENCE):
        __tracebackhide__ = True
        deadline = time.monotonic() + seconds
        while not (value := condition()):
            if time.monotonic() > deadline:
                raise AssertionError(f"never saw {what}; the draft is {self.draft!r}\n{self.text[-4000:]}")
            self.read(0.01)
        return value

    def see(self, *texts):
        """Waits for all the texts at once, wherever rows were broken."""
        __tracebackhide__ = True
        wanted = ["".join(text.split()) for text in texts]
        self.until(lambda: all(map("".join(self.text.split()).__contains__, wanted)), repr(texts))

    def see_row(self, pattern):
        __tracebackhide__ = True
        return self.until(lambda: re.search(pattern, self.text, re.M), f"a row like {pattern!r}")

    def see_draft(self, draft):
        __tracebackhide__ = True
        self.until(lambda: self.draft == draft, f"the draft {draft!r}")

    def see_status(self, pattern):
        __tracebackhide__ = True
        self.until(lambda: re.search(pattern, self.status_row), f"a status row like {pattern!r}")

    def see_question(self, words):
        """Waits until a question is open and has the keys."""
        __tracebackhide__ = True
        self.until(lambda: self.draft == "|" and words in self.live, f"the question {words!r}")

    def see_question_closed(self, words):
        __tracebackhide__ = True
        self.until(lambda: self.draft == "|" and words not in self.live, f"the question {words!r} close")

    def see_verdict(self, number=1):
        __tracebackhide__ = True
        self.until(lambda: len(self.verdicts) >= number and self.draft is not None, f"verdict number {number}")
        return self.verdicts[number - 1]

    def see_exit(self):
        __tracebackhide__ = True
        self.until(lambda: self.exit_status is not None, "the program exit")
        return self.exit_status
