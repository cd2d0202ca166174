"""Install the peers, and prepare codehamr's forms. What lasts goes to the user's cache folder, never the checkout."""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from . import ROOT, Failure
from .programs import Codehamr, Codex, Pi
from .report import progress

PI, CODEX, NODE = "1.11.0", "0.177.4", "26.10.0"
FORMS = ("script", "entry", "zipapp", "binary")
FROM_SOURCE = FORMS[:2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "codehamr-bench")


def run(*command):
    if not shutil.which(command[0]):
        raise Failure(f"{command[0]} is needed on PATH")
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    if done.returncode:
        raise Failure(f"{' '.join(map(str, command))} failed:\n{done.stdout[-2000:]}")


def cached(name, install, *arguments):
    folder = CACHE / name
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / ".ready").exists():
            progress(f"installing {folder}")
            shutil.rmtree(folder, ignore_errors=True)
            install(folder, *arguments)
            (folder / ".ready").touch()
    return folder


def npm(folder, package):
    run("npm", "install", "--ignore-scripts", "--prefix", folder, package)


def conda(folder, package):
    run(
        "micromamba",
        "create",
        "-y",
        "-r",
        CACHE / "mamba",
        "-p",
        folder,
        "--override-channels",
        "-c",
        "conda-forge",
        package,
    )


def venv(folder, package):
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/python", "-m", "pip", "install", package)


def peers():
    node = cached(f"node-{NODE}", conda, f"nodejs={NODE}") / "bin/node"
    pi = cached(f"pi-{PI}", npm, f"@earendil-works/pi-coding-agent@{PI}")
    return [Pi(node, pi), Codex(cached(f"codex-{CODEX}", npm, f"@openai/codex@{CODEX}"))]


def python():
    return str(cached(f"python-{sys.version.split()[0]}", venv, "PyYAML") / "bin/python")


def form(kind, scratch, module=None):
    """One form of codehamr, copied into `scratch` so that edits and builds during a run don't reach it.

    `module` is another copy of codehamr.py to make it from.
    """
    built = {"zipapp": "dist/codehamr.pyz", "binary": "dist/codehamr"}.get(kind)
    source = module or ROOT / (built or "codehamr.py")
    if not source.is_file():
        raise Failure(f"the {kind} form needs {source}, which does not exist yet")
    name = f"{kind} of {module}" if module else kind
    folder = Path(tempfile.mkdtemp(dir=scratch))
    copy = str(shutil.copy(source, folder / (source.name if built else "codehamr.py")))
    if kind == "binary":
        return Codehamr(name, [copy])
    if kind == "entry":
        for needed in ("pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(ROOT / needed, folder)
        environment = Path(tempfile.mkdtemp(dir=scratch))
        venv(environment, folder)
        return Codehamr(name, [str(environment / "bin/codehamr")])
    return Codehamr(name, [python(), copy])


def switchable(scratch):
    """The module behind the launcher that can switch its undo off."""
    folder = tempfile.mkdtemp(dir=scratch)
    shutil.copy(ROOT / "codehamr.py", folder)
    return Codehamr("module", [python(), str(ROOT / "bench/launcher.py"), folder])
