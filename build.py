#!/usr/bin/env python3
"""Runs, tests and packages codehamr. It needs only Python: each task installs its tools into .venv on first use."""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parent
SOURCE, DIST, RELEASE = ROOT / "codehamr.py", ROOT / "dist", ROOT / "dist" / "release"
VENV = ROOT / (os.environ.get("CODEHAMR_VENV") or ".venv")
WINDOWS = os.name == "nt"
PYTHON = VENV / ("Scripts/python.exe" if WINDOWS else "bin/python")
BINARY = DIST / ("codehamr.exe" if WINDOWS else "codehamr")
ZIPAPP = DIST / "codehamr.pyz"

# The binary unpacks itself at every start, so what PyInstaller would add in vain costs time as well as space.
UNUSED_MODULES = [
    "yaml._yaml",
    "bz2",
    "lzma",
    "_zstd",
    "decimal",
    "pickle",
    "csv",
    "tarfile",
    "readline",
    "statistics",
]
EAST_ASIAN_CODECS = [f"_codecs_{name}" for name in ("cn", "hk", "iso2022", "jp", "kr", "tw")]
WINDOWS_MODULES = ["ctypes", *EAST_ASIAN_CODECS]


def call(*command: str | Path, cwd: Path = ROOT, **variables: str) -> None:
    """Runs one step. It keeps off stdin and stdout, which belong to the agent under `run`."""
    environment = {**os.environ, **variables}
    status = subprocess.call(
        command, cwd=cwd, env=environment, stdin=subprocess.DEVNULL, stdout=sys.stderr
    )
    if status:
        sys.exit(f"build.py: exit status {status} from: {' '.join(map(str, command))}")


def become(*command: str | Path) -> NoReturn:
    """Hands this process over to the command, so that signals and the exit status are its own."""
    if WINDOWS:  # it has no real exec; the console sends Ctrl+C to the child as well
        signal.signal(signal.SIGINT, lambda *_: None)
        sys.exit(subprocess.call(command))
    os.execv(command[0], command)


def ask(expression: str) -> str:
    """The value of an expression about the program, which only the Python in .venv can import."""
    script = f"import codehamr, platform; print({expression})"
    return subprocess.check_output([PYTHON, "-c", script], cwd=ROOT, text=True).strip()


def requirements(*groups: str) -> list[str]:
    lists = dict(
        re.findall(
            r"^(\w+) = (\[.*\])$", (ROOT / "pyproject.toml").read_text("utf-8"), re.MULTILINE
        )
    )
    return [requirement for group in groups for requirement in json.loads(lists[group])]


def pip(*arguments: str | Path) -> None:
    call(PYTHON, "-m", "pip", "-qq", "--disable-pip-version-check", *arguments)


def prepare(*groups: str) -> None:
    """Makes .venv hold the program's dependencies and these groups from pyproject.toml."""
    record = VENV / "installed.txt"
    if not PYTHON.exists():
        orphaned = (VENV / "pyvenv.cfg").exists()  # the Python that made it is gone
        call(sys.executable, "-m", "venv", *(["--clear"] if orphaned else []), VENV)
        record.touch()
    elif not record.exists():  # left half made, or made by another tool
        call(PYTHON, "-m", "ensurepip")
        record.touch()
    installed = record.read_text().splitlines()
    missing = [
        wanted for wanted in requirements("dependencies", *groups) if wanted not in installed
    ]
    if missing:
        print(f"Installing into {VENV}: {' '.join(missing)}", file=sys.stderr)
        pip("install", *missing)
        record.write_text("\n".join(installed + missing))


def run(arguments: list[str]) -> None:
    """run the agent in the current directory"""
    prepare()
    launch = f"import sys; sys.path[0] = {str(ROOT)!r}; import codehamr; codehamr.main()"  # an import caches bytecode
    become(PYTHON, "-c", launch, *arguments)


def test(arguments: list[str]) -> None:
    """run the tests; the arguments go to pytest"""
    prepare("test")
    os.chdir(ROOT)
    become(PYTHON, "-m", "pytest", "-n", "3", "--dist", "loadgroup", *arguments)


def bench(arguments: list[str]) -> None:
    """run the benchmark"""
    prepare("test")
    become(PYTHON, ROOT / "bench", *arguments)


def lint() -> None:
    """check style, formatting and types"""
    prepare("lint")
    call(PYTHON, "-m", "ruff", "check")
    call(PYTHON, "-m", "ruff", "format", "--check")
    call(PYTHON, "-m", "mypy")


def stamped(source: Path, releases_url: str) -> bytes:
    """The program or an installer, with its empty RELEASES_URL filled in."""
    if not re.fullmatch(
        r"(https?://[\w.:/~\[\]-]+)?", releases_url
    ):  # it must need no quoting in three languages
        sys.exit(f"build.py: not a plain http(s) address: {releases_url}")
    line = rb'^(RELEASES_URL ?= ?"|set "RELEASES_URL=)(?=")'
    address = releases_url.rstrip("/").encode()
    content, count = re.subn(
        line, lambda match: match[1] + address, source.read_bytes(), flags=re.MULTILINE
    )
    if count != 1:
        sys.exit(f"build.py: {source.name} must have exactly one empty RELEASES_URL line")
    return content


def zipapp(releases_url: str = "") -> None:
    """write dist/codehamr.pyz, which runs on any Python from 3.9"""
    prepare("zipapp")
    [pyyaml] = requirements("bundled")
    fetched = VENV / "bundled" / pyyaml
    if not fetched.exists():
        pip("install", "--no-compile", "--target", fetched, pyyaml)
    # Sources and licences only: the C extension and the wheel's records differ from one platform to the next.
    contents = {f"yaml/{path.name}": path.read_bytes() for path in fetched.glob("yaml/*.py")}
    contents["yaml/LICENSE"] = next(fetched.glob("*.dist-info/**/LICENSE")).read_bytes()
    contents["LICENSE"] = (ROOT / "LICENSE").read_bytes()
    contents[SOURCE.name] = stamped(SOURCE, releases_url)
    DIST.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "yaml").mkdir()
        for name, content in contents.items():
            Path(scratch, name).write_bytes(content.replace(b"\r\n", b"\n"))
            Path(scratch, name).chmod(
                0o644
            )  # modes are stored, and must not follow the builder's umask
        options = [
            "--reproducible",
            "--entry-point",
            "codehamr:main",
            "--python",
            "/usr/bin/env python3",
        ]
        call(PYTHON, "-m", "shiv", *options, "--site-packages", scratch, "--output-file", ZIPAPP)


def idle_inspect_hook(folder: Path) -> Path:
    """Displaces the hook that imports `inspect` and `zipfile` at every start. PyInstaller warns of it."""
    (folder / "rthooks").mkdir()
    (folder / "rthooks" / "idle.py").touch()
    (folder / "rthooks.dat").write_text("{'inspect': ['idle.py']}")
    return folder


def binary(releases_url: str = "") -> None:
    """write dist/codehamr, a program for this platform that needs no Python"""
    prepare("binary")
    # On Windows stripping breaks libraries, and the console may use an East Asian code page.
    options = ["--onefile", "--noupx", "--log-level=WARN", *([] if WINDOWS else ["--strip"])]
    options += [
        f"--exclude-module={name}" for name in UNUSED_MODULES + ([] if WINDOWS else WINDOWS_MODULES)
    ]
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, SOURCE.name).write_bytes(stamped(SOURCE, releases_url))
        options.append(f"--additional-hooks-dir={idle_inspect_hook(Path(scratch))}")
        variables = {
            "PYINSTALLER_CONFIG_DIR": str(VENV / "pyinstaller"),  # its cache of stripped libraries
            "PYINSTALLER_ZLIB_COMPRESSION_LEVEL": "0",  # over twice the size, but a third off every start
        }
        call(
            PYTHON,
            "-m",
            "PyInstaller",
            *options,
            "--distpath",
            DIST,
            SOURCE.name,
            cwd=Path(scratch),
            **variables,
        )


def wheel() -> None:
    """write a wheel to dist/"""
    prepare("requires")
    call(PYTHON, "-m", "hatchling", "build", "--target", "wheel", "--directory", DIST)


def install() -> None:
    """build the binary and put it in $PREFIX/bin (default /usr/local/bin)"""
    binary()
    call(BINARY, "--version")
    folder = Path(os.environ.get("PREFIX") or "/usr/local", "bin").expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            dir=folder
        ) as scratch:  # a rename spares a session that is running
            os.replace(shutil.copy(BINARY, scratch), folder / BINARY.name)
    except OSError as error:
        sys.exit(
            f"build.py: cannot write to {folder}: {error.strerror}. Set PREFIX=~/.local, or copy {BINARY} there."
        )
    print(f"Installed {folder / BINARY.name}")


def release_binary(releases_url: str) -> None:
    """add this platform's binary to dist/release/, under its published name"""
    binary(releases_url)
    RELEASE.mkdir(exist_ok=True)
    shutil.copy(
        BINARY, RELEASE / ask("codehamr.binary_name(platform.system(), platform.machine())")
    )


def release(releases_url: str) -> None:
    """add the portable files to dist/release/, then the sums of everything in it"""
    zipapp(releases_url)
    wheel()  # never stamped: updating it is pip's job
    version = ask("codehamr.VERSION")
    RELEASE.mkdir(exist_ok=True)
    for built in (ZIPAPP, DIST / f"codehamr-{version}-py3-none-any.whl"):
        shutil.copy(built, RELEASE)
    for source in (SOURCE, ROOT / "install.sh", ROOT / "install.cmd"):
        (RELEASE / source.name).write_bytes(stamped(source, releases_url))
    (RELEASE / "VERSION").write_bytes(f"{version}\n".encode())
    assets = sorted(path for path in RELEASE.iterdir() if path.name != "SHA256SUMS")
    sums = "".join(
        f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n" for path in assets
    )
    (RELEASE / "SHA256SUMS").write_bytes(sums.encode())


def main() -> None:
    for forwarding in (run, test, bench):  # their arguments belong to another program, even -h
        if sys.argv[1:2] == [forwarding.__name__]:
            forwarding(sys.argv[2:])
    parser = argparse.ArgumentParser(description=__doc__)
    tasks = parser.add_subparsers(required=True, metavar="TASK")
    for task in (run, test, bench, lint, zipapp, binary, wheel, install, release_binary, release):
        options = tasks.add_parser(
            task.__name__.replace("_", "-"), help=task.__doc__, description=task.__doc__
        )
        options.set_defaults(task=task)
        if task in (release_binary, release):
            options.add_argument(
                "releases_url", help="to stamp in, such as https://github.com/OWNER/REPO/releases"
            )
    chosen = vars(parser.parse_args(sys.argv[1:] or ["--help"]))
    chosen.pop("task")(**chosen)


if __name__ == "__main__":
    main()
