"""Isolation, and memory and CPU over a process tree.

One program runs at a time and the benchmark adopts orphans, so the tree is every descendant of this process.
"""

import contextlib
import ctypes
import fcntl
import os
import resource
import signal
import socket
import struct
import threading
import time
from pathlib import Path

MIB = 1 << 20
CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
PR_SET_CHILD_SUBREAPER = 36
PF_FORKNOEXEC = 0x40
SAMPLE_SECONDS = 0.005
FORK_SECONDS = 0.1  # until it calls exec, a fork shows its parent's pages; it counts only once it has lived this long
MEMORY_LIMIT = 6 << 30


def adopt_orphans():
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def leave_network():
    """Move this process, which must have no threads yet, into a network namespace with only loopback."""
    user, group = os.geteuid(), os.getegid()
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET | (CLONE_NEWUSER if user else 0)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    if user:
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            Path("/proc/self", name).write_text(text)
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def proc(pid, name):
    with open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read()


def stat(pid):
    """The fields of /proc/PID/stat from the state onwards."""
    return proc(pid, "stat").rpartition(b")")[2].split()


def descendants(parents=None):
    """The tree's process ids. `parents` keeps what is known between calls, so that only new processes are read."""
    parents = {} if parents is None else parents
    alive = {int(name) for name in os.listdir("/proc") if name.isdigit()}
    for pid in alive - parents.keys():
        with contextlib.suppress(OSError, IndexError):
            parents[pid] = int(stat(pid)[1])
    tree = {os.getpid()}
    while more := {pid for pid, parent in parents.items() if parent in tree} - tree:
        tree |= more
    for pid in parents.keys() - alive - tree:
        del parents[pid]
    return (tree & alive) - {os.getpid()}


def kill_tree():
    for pid in descendants():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def reap_tree():
    """End and collect what a program left behind, which adds its CPU time to `finished_cpu`."""
    with contextlib.suppress(ChildProcessError):
        while True:
            kill_tree()
            os.wait()


def finished_cpu():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def running_cpu():
    """CPU seconds so far of the processes now in the tree, from each one's CPU clock."""
    total = 0
    for pid in descendants():
        with contextlib.suppress(OSError):
            total += time.clock_gettime(~pid << 3 | 2)  # what clock_getcpuclockid(3) returns
    return total


class PeakMemory:
    """The highest sampled sum of resident memory, or one process's own high-water mark if that is more."""

    def __init__(self):
        self.bytes, self.parents, self.born = 0, {}, {}
        self.done = threading.Event()
        self.thread = threading.Thread(target=self.watch, daemon=True)

    def __enter__(self):
        self.thread.start()
        return self

    def __exit__(self, *_):
        self.done.set()
        self.thread.join()

    def watch(self):
        while not self.done.wait(SAMPLE_SECONDS):
            sizes = [self.sizes(pid) for pid in descendants(self.parents)]
            self.bytes = max(self.bytes, sum(now for now, _ in sizes), *(peak for _, peak in sizes))
            if self.bytes > MEMORY_LIMIT:
                kill_tree()

    def sizes(self, pid):
        age = time.monotonic() - self.born.setdefault(pid, time.monotonic())
        with contextlib.suppress(OSError, IndexError):  # it has exited
            if age > FORK_SECONDS or not int(stat(pid)[6]) & PF_FORKNOEXEC:
                status = proc(pid, "status")
                return [int(status.split(field)[1].split()[0]) * 1024 for field in (b"VmRSS:", b"VmHWM:")]
        return 0, 0
