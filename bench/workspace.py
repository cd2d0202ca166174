"""A scratch home, project and server for one program, and headless runs in them."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import threading
import time
from collections import namedtuple
from pathlib import Path

from server import say

from . import Failure, processes
from .model import MODEL, TimedServer

TASK = "Find out why the nightly export drops its last row, and report the cause."
DONE = say("That is all.")
Run = namedtuple("Run", "started ended cpu memory stdout")


class Workspace(contextlib.ExitStack):
    """Use as a context manager. Entering it makes one unmeasured run, which fills the program's own caches."""

    def __init__(self, program, window=262144, git=True, at_home=False, tuned=False, server=None, model=MODEL):
        super().__init__()
        self.program, self.window, self.git, self.at_home = program, window, git, at_home
        self.tuned, self.server, self.model = tuned, server or TimedServer(), model

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-"))).resolve()
            stack.enter_context(self.server)
            self.prepare()
            self.run(DONE)
            self.push(stack.pop_all())
        return self

    def prepare(self):
        self.home = self.root / "home"
        self.project = self.home if self.at_home else self.root / "project"
        for folder in (self.home, self.project, self.root / "tmp"):
            folder.mkdir(exist_ok=True)
        self.env = {
            "PATH": os.pathsep.join([os.path.dirname(shutil.which("git") or "/bin/git"), "/usr/bin", "/bin"]),
            "HOME": str(self.home),
            "TMPDIR": str(self.root / "tmp"),
            "LANG": "C.UTF-8",
            "TERM": "xterm-256color",
            **self.program.configure(self, self.window),
        }
        if self.git:
            self.sh("git init -q")

    def sh(self, command):
        subprocess.run(command, shell=True, cwd=self.project, env=self.env, check=True)

    def spawn(self, command, **streams):
        return subprocess.Popen(command, cwd=self.project, env=self.env, start_new_session=True, **streams)

    def run(self, *steps, command=None, options=(), observer=None, memory=False, timeout=120, exact=True):
        """One headless turn, which must exit 0 and, if `exact`, take just these steps. Sampling `memory` costs time."""
        self.server.script(*steps, observer=observer)
        peak, watchdog = processes.PeakMemory(), threading.Timer(timeout, processes.kill_tree)
        command = [*(command or self.program.headless(TASK)), *options]
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            with peak if memory else contextlib.nullcontext():
                watchdog.start()
                cpu, started = processes.finished_cpu(), time.perf_counter()
                try:
                    status = self.spawn(command, stdin=subprocess.DEVNULL, stdout=out, stderr=err).wait()
                    ended = time.perf_counter()
                finally:
                    watchdog.cancel()
                    processes.reap_tree()
            stdout, stderr = contents(out), contents(err)
        if status or self.server.faults or (exact and len(self.server.arrived) != len(steps)):
            took = f"{len(self.server.arrived)} of {len(steps)} requests in {ended - started:.0f} s"
            cause = self.server.faults[-1] if self.server.faults else stderr[-400:]
            raise Failure(f"{self.program.name}: exit {status} after {took}: {cause}")
        return Run(started, ended, processes.finished_cpu() - cpu, peak.bytes, stdout)

    def disk(self, under=None):
        """Bytes in all files under a folder, or else under the home, the project and the temporary folder."""
        walk = os.walk(under or self.root)
        return sum(os.lstat(f"{folder}/{name}").st_size for folder, _, names in walk for name in names)


def contents(file):
    file.seek(0)
    return file.read().decode(errors="replace")
