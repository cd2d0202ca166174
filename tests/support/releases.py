"""Real releases, built by build.py from a copy of the project, and a loopback server that publishes them."""

import functools
import hashlib
import os
import platform
import re
import shutil
import sys
from pathlib import Path

import pytest

import codehamr
from server import ModelServer, Reply
from smoke import environment, execute

ROOT = Path(__file__).resolve().parents[2]
WINDOWS = os.name == "nt"
CURRENT, FUTURE = codehamr.VERSION, "10.0.0"
BINARY = codehamr.binary_name(platform.system(), platform.machine())
VENV = ROOT / (os.environ.get("CODEHAMR_VENV") or ".venv")
WITH_BINARY = os.environ.get("CODEHAMR_TEST_BINARY") == "1"
STAMP = "http://127.0.0.1:9/stamped/releases"  # never contacted: tests override it, or stamp their own server

one_worker = pytest.mark.xdist_group("releases")  # so that each release is built once
needs_binary = pytest.mark.skipif(not WITH_BINARY, reason="CODEHAMR_TEST_BINARY=1 builds and tests the binary")
needs_posix = pytest.mark.skipif(WINDOWS, reason="needs POSIX")
FORMS = ["codehamr.py", "codehamr.pyz", pytest.param(BINARY, marks=needs_binary)]


def copy_project(folder, version=CURRENT):
    folder.mkdir()
    for name in ("build.py", "pyproject.toml", "README.md", "LICENSE", "install.sh", "install.cmd"):
        shutil.copy(ROOT / name, folder)
    source = re.sub(rb'(?m)^VERSION = ".*?"', f'VERSION = "{version}"'.encode(), (ROOT / "codehamr.py").read_bytes())
    (folder / "codehamr.py").write_bytes(source)
    return folder


def build(project, *arguments, wrapper=(), cwd=None, **variables):
    """Runs a copy's build.py, sharing the checkout's .venv."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("CODEHAMR_")}
    variables = {**kept, "CODEHAMR_VENV": VENV, **variables}
    command = [*wrapper, sys.executable, project / "build.py", *arguments]
    return execute(command, cwd=cwd, env={name: str(value) for name, value in variables.items()})


@functools.cache
def built_release(base, version):
    project = copy_project(base / f"release-{version}", version)
    for task in ["release-binary", "release"] if WITH_BINARY else ["release"]:
        result = build(project, task, STAMP)
        assert result.returncode == 0, result.stderr
    return project / "dist" / "release"


def without_write_access(folder):
    """Makes the folder read-only, and returns the words to put before a command so that this binds root too."""
    if WINDOWS or (os.geteuid() == 0 and not shutil.which("setpriv")):
        pytest.skip("cannot make a folder read-only here")
    folder.chmod(0o555)
    return ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] if os.geteuid() == 0 else []


class Site(ModelServer):
    """Publishes one release, and has a user with `target` as the place of the installed program."""

    def __init__(self, folder, tmp_path_factory):
        super().__init__()
        self.release = functools.partial(built_release, tmp_path_factory.getbasetemp())
        self.folder, self.home = folder, folder / "a home"
        self.target = self.home / "bin" / ("codehamr.exe" if WINDOWS else "codehamr")
        self.releases_url = f"{self.url}/releases"
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        self.env = environment(self.home, PATH=path, CODEHAMR_RELEASES_URL=self.releases_url)
        self.assets = {}

    def publish(self, version):
        for path in self.release(version).iterdir():
            self.put(path.name, path.read_bytes())

    def put(self, name, content, sent=None, hold=None):
        """Serves an asset behind a redirect, as GitHub does. The connection ends after `sent` bytes."""
        self.assets[name] = content
        self.pages[f"/releases/latest/download/{name}"] = Reply([], 302, {"Location": f"{self.url}/files/{name}"})
        self.pages[f"/files/{name}"] = Reply([content[:sent]], 200, {"Content-Length": str(len(content))}, hold)

    def put_summed(self, name, content):
        self.put(name, content)
        others = [line for line in self.assets["SHA256SUMS"].decode().splitlines(True) if line.split()[1] != name]
        self.put("SHA256SUMS", "".join([*others, f"{hashlib.sha256(content).hexdigest()}  {name}\n"]).encode())

    def spoil(self, name, fault):
        content = self.assets[name]
        if fault == "wrong sum":
            self.put(name, content + b"\n")  # it would still run
        elif fault == "no sum":
            self.put("SHA256SUMS", f"{hashlib.sha256(content).hexdigest()}  other-{name}\n".encode())
        elif fault == "cut download":
            self.put(name, content, sent=len(content) // 2)
        elif fault == "missing file":
            del self.pages[f"/files/{name}"]
        else:
            assert fault == "broken program"
            failing = b"#!/usr/bin/env python3\nraise SystemExit(1)\n"
            # Windows may answer a file that is no program with a dialog, so there it is some other program.
            self.put_summed(name, Path(shutil.which("hostname")).read_bytes() if WINDOWS else failing)

    def place(self, form, version):
        """Installs a form by hand, and returns the command that runs it."""
        self.target.parent.mkdir(parents=True)
        shutil.copy(self.release(version) / form, self.target)
        return [self.target] if form == BINARY else [sys.executable, self.target]

    def run(self, *command, **options):
        return execute(command, cwd=self.folder, env=self.env, **options)

    def holds_only(self, form, version):
        """Whether exactly that file is installed, with no litter beside it."""
        beside = [path for path in self.target.parent.iterdir() if not (WINDOWS and path.suffix == ".old")]
        return beside == [self.target] and self.target.read_bytes() == (self.release(version) / form).read_bytes()

    def downloads(self):
        return [hit.path.split("/")[-1] for hit in self.hits if hit.path.startswith("/releases/")]
