"""A program in a pseudo-terminal. Waiting looks at raw bytes, so that screen emulation is never in a timing."""

import fcntl
import os
import re
import select
import shutil
import struct
import termios
import time

from . import Failure, processes

ROWS, COLUMNS = 40, 120
ANSWERS = {  # a program that asks the terminal a question must not be left to time out
    b"\x1b[6n": b"\x1b[1;1R",
    b"\x1b[c": b"\x1b[?62;22c",
    b"\x1b]10;?": b"\x1b]10;rgb:ffff/ffff/ffff\x1b\\",
    b"\x1b]11;?": b"\x1b]11;rgb:0000/0000/0000\x1b\\",
}
QUESTION = re.compile(b"|".join(map(re.escape, ANSWERS)))
PROBE = "ж"  # a key that no program prints by itself


class Terminal:
    """Use as a context manager. The kernel's echo is off from the start, so only the program can show a key."""

    def __init__(self, space, *options, typed=""):
        self.master, self.slave = os.openpty()
        self.output = bytearray()
        fcntl.ioctl(self.slave, termios.TIOCSWINSZ, struct.pack("4H", ROWS, COLUMNS, 0, 0))
        modes = termios.tcgetattr(self.slave)
        modes[3] &= ~termios.ECHO
        termios.tcsetattr(self.slave, termios.TCSANOW, modes)
        self.type(typed)
        # A session leader that opens a terminal makes it its controlling one.
        command = [shutil.which("sh"), "-c", 'exec "$@" <>"$0" >&0 2>&0', os.ttyname(self.slave)]
        self.started = time.perf_counter()
        self.process = space.spawn([*command, *space.program.command, *options])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        processes.kill_tree()
        self.process.wait()
        processes.reap_tree()
        os.close(self.master)
        os.close(self.slave)

    def type(self, keys):
        """Returns the moment of typing. `wait` then looks only at what is printed afterwards."""
        self.mark, now = len(self.output), time.perf_counter()
        os.write(self.master, keys.encode())
        return now

    def read(self, timeout):
        if select.select([self.master], [], [], max(timeout, 0))[0]:
            data = os.read(self.master, 1 << 16)
            self.output += data
            for question in QUESTION.findall(data):
                os.write(self.master, ANSWERS[question])

    def until(self, condition, timeout):
        deadline = time.perf_counter() + timeout
        while not condition():
            if time.perf_counter() > deadline or self.process.poll() is not None:
                return False
            self.read(min(0.001, timeout))
        return True

    def pause(self, seconds):
        self.until(lambda: False, seconds)

    def shows(self, text):
        found = text.encode().lower() in self.output[self.mark :].lower()
        if not found:
            self.mark = max(self.mark, len(self.output) - len(text.encode()))
        return found

    def expect(self, condition, what, timeout=30):
        if not self.until(condition, timeout):
            raise Failure(f"never saw {what}; the screen ends: {' '.join(self.screen().split())[-300:]}")
        return time.perf_counter()

    def wait(self, text, timeout=30):
        """The moment at which `text` is printed, in any case."""
        return self.expect(lambda: self.shows(text), repr(text), timeout)

    def raw(self):
        return self.expect(lambda: not termios.tcgetattr(self.slave)[3] & termios.ICANON, "raw mode")

    def first_echo(self):
        """Seconds from the spawn to an echo. The key is typed once the terminal is raw, and again if it is dropped."""
        self.raw()
        for _ in range(1000):
            os.write(self.master, PROBE.encode())
            if self.until(lambda: self.shows(PROBE), 0.02):
                break
        return self.wait(PROBE, 0) - self.started

    def screen(self):
        import pyte

        screen = pyte.Screen(COLUMNS, ROWS)
        private = rb"\x1b\[[<=>?][\d;]*[mnu]"  # keyboard protocols, which pyte misreads
        pyte.ByteStream(screen).feed(re.sub(private, b"", bytes(self.output[-100_000:])))
        return "\n".join(screen.display)
