"""Latency and CPU in a terminal. Each case takes a workspace and returns its figures by label."""

import threading
import time
from statistics import median, quantiles

from server import Reply, bash

from . import processes
from .model import deltas
from .terminal import Terminal
from .workspace import DONE, TASK

RATE = 2000  # deltas a second
CLEAR_LINE, CTRL_C = "\x15", "\x03"


def paced(pieces):
    start = time.perf_counter()
    for number, piece in enumerate(pieces):
        time.sleep(max(0, start + number / RATE - time.perf_counter()))
        yield piece


def submit(terminal):
    terminal.first_echo()
    terminal.type(CLEAR_LINE + TASK)
    terminal.wait(TASK[-10:])
    terminal.pause(0.1)  # or Enter could be taken for part of a paste
    return terminal.type("\r")


def typing(space, _):
    space.server.script(Reply(paced(deltas(30 * RATE, " The end."))))
    latencies = []
    with Terminal(space) as terminal:
        submit(terminal)
        terminal.wait("parser")
        for number in range(300):
            key = chr(0x4E00 + number)  # each key is new, so a redraw can't be taken for its echo
            typed = terminal.type(key)
            latencies.append(1000 * (terminal.wait(key) - typed))
            if number % 30 == 29:
                terminal.type(CLEAR_LINE)
            terminal.pause(0.011 + number % 7 * 0.003)  # uneven, so as not to fall in step with a frame rate
    label = f"Key echo while {RATE:,} deltas a second stream"
    return {f"{label}, median ms": median(latencies), f"{label}, p99 ms": quantiles(latencies, n=100)[98]}


def idle(space, _):
    with Terminal(space) as terminal:
        terminal.first_echo()
        terminal.pause(1)
        cpu, start = processes.running_cpu(), time.perf_counter()
        terminal.pause(3)
        return {
            "Idle CPU at the prompt, % of a core": 100 * (processes.running_cpu() - cpu) / (time.perf_counter() - start)
        }


def cancel(space, options):
    def seconds(step):
        space.server.script(step, DONE)
        with Terminal(space, "--yolo") as terminal:
            submit(terminal)
            terminal.expect(lambda: space.server.arrived, "a request")
            terminal.pause(0.3)
            typed = terminal.type(CTRL_C)
            return terminal.wait("cancelled") - typed

    release, stream = threading.Event(), deltas(5 * RATE, " The end.")
    moments = {
        "before the headers": lambda _: Reply([], hold=release),
        "while a reply streams": lambda _: Reply(paced(stream)),
        "while a command runs": bash("sleep 30"),
    }
    try:
        return {
            f"Ctrl+C {moment}, ms": 1000 * median(seconds(step) for _ in range(options.samples))
            for moment, step in moments.items()
        }
    finally:
        release.set()


def stream(space, options):
    def cpu(pieces):
        space.server.script(Reply(pieces))
        with Terminal(space) as terminal:
            submit(terminal)
            before = processes.running_cpu()
            terminal.wait("unchanged", timeout=60)
            return processes.running_cpu() - before

    short, long = deltas(1, " The end."), deltas(20_000, " The end.")
    label = "CPU for a 20,000-delta stream in the terminal"
    return {
        f"{label}, sent at once, s": median(cpu(long) - cpu(short) for _ in range(options.samples)),
        f"{label}, {RATE:,} a second, s": cpu(paced(long)) - cpu(short),
    }


CASES = (typing, idle, cancel, stream)
LIMITS = {"Ctrl+C while a command runs, ms": 100}
