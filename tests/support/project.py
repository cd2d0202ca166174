"""A scratch git project with one bug and one failing test, and the means to run the real program in it."""

import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

from server import bash, edit, outputs, say

SCRIPT = Path(__file__).resolve().parents[2] / "codehamr.py"
# Importing the module uses its cached bytecode. CODEHAMR_CMD points the tests at a binary or a zipapp.
LAUNCH = f"import sys; sys.path[0] = {str(SCRIPT.parent)!r}; import codehamr; codehamr.main()"
PROGRAM = shlex.split(os.environ.get("CODEHAMR_CMD", "")) or [sys.executable, "-c", LAUNCH]

FILES = {
    "shop.py": "def total(price, count):\n    return price + count\n",
    "test_shop.py": (
        "from shop import total\n\n\n"
        "def test_total():\n    assert total(3, 4) == 12\n\n\n"
        "if __name__ == '__main__':\n    print('checking totals')\n"
        "    test_total()\n    print('all totals are right')\n"
    ),
}
TEST = "python3 -B test_shop.py"
GREEN = "all totals are right"
FIX = edit("shop.py", "price + count", "price * count")
WRONG_FIX = edit("shop.py", "price + count", "price - count")
RUN_TEST = bash(TEST)
CLAIM = say(f"Fixed.\nReceipt: {GREEN}")
GIVE_UP = say("Unverified: I cannot check this.")
ANSWER = say("It adds them.")


def quote_status(request):
    return say("Receipt: " + outputs(request)[-1].splitlines()[-1])


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the awaited condition never held"
        time.sleep(0.01)
    return value


class Result:
    def __init__(self, code, out, err):
        self.code, self.out, self.err = code, out, err
        assert "Traceback (most recent call last):\n  File" not in err or "shop" in err, err
        assert "A bug in codehamr" not in out + err, out + err

    def __repr__(self):
        return f"exit {self.code}\nstdout: {self.out[-2000:]}\nstderr: {self.err[-2000:]}"

    @property
    def events(self):
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def verdict(self):
        assert self.events[-1]["type"] == "verdict"
        return self.events[-1]


class Project:
    def __init__(self, base, server, git=True):
        self.base, self.server, self.dir, self.home = base, server, base / "shop", base / "settings"
        self.env = {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "LANG": "C.UTF-8",
            "HOME": str(base),
            "CODEHAMR_HOME": str(self.home),
            "CODEHAMR_NO_UPDATE_CHECK": "1",
        }
        for name, text in FILES.items():
            self.put(name, text)
        if git:
            self.sh("git init -q && git config user.name dev && git config user.email dev@example.com")
            self.commit()
        self.configure()

    def sh(self, line):
        return subprocess.check_output(line, shell=True, cwd=self.dir, env=self.env, text=True)

    def commit(self):
        self.sh("git add -A -- . ':!.codehamr' && git commit -qm snapshot")

    def put(self, name, content):
        path = self.dir / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def get(self, name):
        return (self.dir / name).read_bytes()

    def configure(self, top="", **fields):
        """Writes the project's config with one profile, `local`. `top` is YAML for the top level."""
        profile = {"llm": "scripted", "url": self.server.url, "key": "", "context_size": 65536, **fields}
        rows = "".join(f"    {name}: {json.dumps(value)}\n" for name, value in profile.items())
        self.put(".codehamr/config.yaml", f"{top}\nactive: local\nmodels:\n  local:\n{rows}")

    def start(self, *steps, flags="--yolo --json -p", prompt="Fix total().", **options):
        if steps:
            self.server.script(*steps)
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        options = {"cwd": self.dir, "env": self.env, "start_new_session": True, **pipes, **options}
        return subprocess.Popen([*PROGRAM, *shlex.split(flags), *[prompt] * bool(prompt)], **options)

    def run(self, *steps, typed=None, **options):
        """`typed` is standard input: piped text with -p, and the user's lines without."""
        with self.start(*steps, **options, **({} if typed is None else {"stdin": subprocess.PIPE})) as process:
            try:
                out, err = process.communicate(typed.encode() if isinstance(typed, str) else typed, timeout=120)
            finally:
                process.kill()
        return Result(process.returncode, (out or b"").decode(), (err or b"").decode())

    @property
    def results(self):
        """The tool results in the latest request."""
        return outputs(self.server.requests[-1])
