#!/usr/bin/env python3
"""Runs, tests and packages codehamr. It needs only Python: each task installs its tools into .venv on first use."""

from __future__ import annotations

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parent
SOURCE, DIST, VENV = ROOT / "codehamr.py", ROOT / "dist", ROOT / ".venv"
WINDOWS = os.name == "nt"
PYTHON = VENV / ("Scripts/python.exe" if WINDOWS else "bin/python")
BINARY = DIST / ("codehamr.exe" if WINDOWS else "codehamr")

# The binary unpacks itself at every start, so what PyInstaller would add in vain costs time as well as space.
UNUSED_MODULES = ["yaml._yaml", "bz2", "lzma", "decimal", "pickle", "csv", "tarfile", "readline", "statistics"]


def call(*command: str | Path, cwd: Path = ROOT, **variables: str) -> None:
    """Runs one step. It keeps off stdin and stdout, which belong to the agent under `run`."""
    environment = {**os.environ, **variables}
    status = subprocess.call(command, cwd=cwd, env=environment, stdin=subprocess.DEVNULL, stdout=sys.stderr)
    if status:
        sys.exit(f"build.py: exit status {status} from: {' '.join(map(str, command))}")


def become(*command: str | Path) -> NoReturn:
    """Hands this process over to the command, so that signals and the exit status are its own."""
    if WINDOWS:  # it has no real exec; the console sends Ctrl+C to the child as well
        signal.signal(signal.SIGINT, lambda *_: None)
        sys.exit(subprocess.call(command))
    os.execv(command[0], list(command))


def requirements(*groups: str) -> list[str]:
    lists = dict(re.findall(r"^(\w+) = (\[.*\])$", (ROOT / "pyproject.toml").read_text("utf-8"), re.MULTILINE))
    return [requirement for group in groups for requirement in json.loads(lists[group])]


def pip(*arguments: str | Path) -> None:
    call(PYTHON, "-m", "pip", "-qq", "--disable-pip-version-check", *arguments)


def prepare(*groups: str) -> None:
    """Makes .venv hold the program's dependencies and these groups from pyproject.toml."""
    record = VENV / "installed.txt"
    if not (PYTHON.exists() and record.exists()):  # new, left half made, or its Python is gone
        call(sys.executable, "-m", "venv", "--clear", VENV)
        record.touch()
    installed = record.read_text().splitlines()
    missing = [wanted for wanted in requirements("dependencies", *groups) if wanted not in installed]
    if missing:
        print(f"Installing into {VENV}: {' '.join(missing)}", file=sys.stderr)
        pip("install", *missing)
        record.write_text("\n".join(installed + missing))


def run(arguments: list[str]) -> None:
    """run the agent in the current directory"""
    prepare()
    become(PYTHON, SOURCE, *arguments)


def test(arguments: list[str]) -> None:
    """run the tests; the arguments go to pytest"""
    prepare("test")
    os.chdir(ROOT)
    become(PYTHON, "-m", "pytest", "-n", "3", "--dist", "loadgroup", *arguments)


def bench(arguments: list[str]) -> None:
    """run the benchmark"""
    prepare("test")
    become(PYTHON, ROOT / "tests" / "bench", *arguments)


def lint() -> None:
    """check style, formatting and types"""
    prepare("lint")
    call(PYTHON, "-m", "ruff", "check")
    call(PYTHON, "-m", "ruff", "format", "--check")
    call(PYTHON, "-m", "mypy")


def stamped(source: Path, releases_url: str) -> bytes:
    """The program or an installer, with its empty RELEASES_URL filled in."""
    if not re.fullmatch(r"(https?://[\w.:/~\[\]-]+)?", releases_url):  # it must need no quoting in three languages
        sys.exit(f"build.py: not a plain http(s) address: {releases_url}")
    line = rb'^(RELEASES_URL ?= ?"|set "RELEASES_URL=)(?=")'
    address = releases_url.rstrip("/").encode()
    content, count = re.subn(line, lambda match: match[1] + address, source.read_bytes(), flags=re.MULTILINE)
    if count != 1:
        sys.exit(f"build.py: {source.name} must have exactly one empty RELEASES_URL line")
    return content


def zipapp(releases_url: str) -> None:
    """write dist/codehamr.pyz, which runs on any Python from 3.9"""
    prepare("zipapp")
    DIST.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        fetched, packed = Path(scratch, "fetched"), Path(scratch, "packed")
        pip("install", "--no-compile", "--target", fetched, *requirements("bundled"))
        # Sources and licences only: the C extension and the wheel's records differ from one platform to the next.
        contents = {f"yaml/{path.name}": path.read_bytes() for path in fetched.glob("yaml/*.py")}
        contents["yaml/LICENSE"] = next(fetched.glob("*.dist-info/**/LICENSE")).read_bytes()
        contents["LICENSE"] = (ROOT / "LICENSE").read_bytes()
        contents[SOURCE.name] = stamped(SOURCE, releases_url)
        (packed / "yaml").mkdir(parents=True)
        for name, content in contents.items():
            (packed / name).write_bytes(content)
            (packed / name).chmod(0o644)  # modes are stored, and must not follow the builder's umask
        options = ["--reproducible", "--entry-point", "codehamr:main", "--python", "/usr/bin/env python3"]
        call(PYTHON, "-m", "shiv", *options, "--site-packages", packed, "--output-file", DIST / "codehamr.pyz")


def binary(releases_url: str) -> None:
    """write dist/codehamr, a program for this platform that needs no Python"""
    prepare("binary")
    options = ["--onefile", "--noupx", "--log-level=WARN", *(f"--exclude-module={name}" for name in UNUSED_MODULES)]
    if not WINDOWS:  # there, stripping breaks libraries, and the console may use an East Asian code page
        options += ["--strip", *(f"--exclude-module=_codecs_{name}" for name in "cn hk iso2022 jp kr tw".split())]
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, SOURCE.name).write_bytes(stamped(SOURCE, releases_url))
        command = [PYTHON, "-m", "PyInstaller", *options, "--distpath", DIST, SOURCE.name]
        # Without compression the file is over twice as large and starts in two thirds of the time.
        call(*command, cwd=Path(scratch), PYINSTALLER_ZLIB_COMPRESSION_LEVEL="0")


def main() -> None:
    forwarding: dict[str, Callable[[list[str]], None]] = {task.__name__: task for task in (run, test, bench)}
    if len(sys.argv) > 1 and sys.argv[1] in forwarding:
        forwarding[sys.argv[1]](sys.argv[2:])
    parser = argparse.ArgumentParser(description=__doc__)
    tasks = parser.add_subparsers(required=True, metavar="TASK")
    for task in (run, test, bench, lint, zipapp, binary):
        options = tasks.add_parser(task.__name__, help=task.__doc__, description=task.__doc__)
        options.set_defaults(task=task)
        if task in (zipapp, binary):
            options.add_argument("--releases-url", default="", metavar="URL", help="where the build looks for updates")
    chosen = vars(parser.parse_args())
    chosen.pop("task")(**chosen)


if __name__ == "__main__":
    main()
