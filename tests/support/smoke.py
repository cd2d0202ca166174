"""Takes a built codehamr through real turns against the scripted server. Needs only Python, on any platform.

Usage: python tests/support/smoke.py PROGRAM [ARGUMENT ...]
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from server import ModelServer, bash, outputs, read, say, write

TEXT = "naïve → 日本語"  # no Windows code page holds all of it


def environment(home, **variables):
    """The caller's environment, with a home of its own and none of the user's settings."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("CODEHAMR_", "PYTEST_"))}
    homes = dict.fromkeys(("HOME", "USERPROFILE", "LOCALAPPDATA", "CODEHAMR_HOME", "PREFIX"), home)
    homes["SHIV_ROOT"] = home / ".shiv"
    return {name: str(value) for name, value in {**kept, **homes, "no_proxy": "127.0.0.1", **variables}.items()}


def make_project(folder, server):
    (folder / ".codehamr").mkdir(parents=True)
    config = f"active: local\nmodels:\n  local:\n    llm: scripted\n    url: {server.url}\n"
    (folder / ".codehamr" / "config.yaml").write_text(config)
    return folder


def execute(command, **options):
    options.setdefault("input", "")
    return subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", timeout=300, **options)


def smoke(command, folder, tls=None, **variables):
    """Raises AssertionError unless the program works. Returns its version line."""
    with ModelServer(tls=tls) as server:
        project = make_project(folder / "a project", server)
        options = {"cwd": project, "env": environment(folder / "home", **variables)}
        version = execute([*command, "--version"], **options)
        assert re.fullmatch(r"codehamr \d+\.\d+\.\d+\n", version.stdout), version

        server.script(write("note.txt", TEXT), read("note.txt"), say(f"{TEXT}\nUnverified: it is only a note."))
        turn = execute([*command, "--yolo", "-p", "Write a note."], **options)
        assert turn.returncode == 3 and TEXT in turn.stdout, turn
        assert (project / "note.txt").read_text("utf-8") == TEXT
        assert TEXT in outputs(server.requests[-1])[-1]

        if os.name != "nt":  # commands do not run on Windows itself
            check = write("check.sh", "test -s note.txt && echo 1 passed, 0 failed\n")
            server.script(check, bash("sh check.sh"), say("Receipt: 1 passed, 0 failed"))
            turn = execute([*command, "--yolo", "--json", "-p", "Check the note."], **options)
            assert turn.returncode == 0, turn
            assert json.loads(turn.stdout.splitlines()[-1])["status"] == "verified", turn
        assert not server.faults, server.faults
    return version.stdout.strip()


def main():
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    command = [os.path.abspath(word) if os.path.isfile(word) else word for word in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as scratch:
        version = smoke(command, Path(scratch))
        began = time.monotonic()
        execute([*command, "--version"], env=environment(Path(scratch, "home")))
        print(f"{version} works, and starts in {time.monotonic() - began:.2f} s")


if __name__ == "__main__":
    main()
