"""Runs whole turns inside the test's process, on a project whose test runner is a quick shell script.

The loop, the tools, the shell and git are real. Only the start of Python is saved, and that is most of a turn's cost.
"""

import os
import subprocess
import sys
from pathlib import Path

import codehamr
from server import bash, edit, outputs, say

# Runs the given scripts, or all in tests/, and sums up as pytest does. Status 77 is a skip.
RUNNER = """\
#!/bin/sh
passed=0 failed=0 skipped=0
case $1 in -*) shift;; esac
[ $# = 0 ] && set -- tests/*.sh
for file; do
    [ -f "$file" ] || { echo "1 error in 0.01s"; exit 2; }
    (. "./$file")
    case $? in
        0) passed=$((passed + 1)); echo "$file is fine";;
        77) skipped=$((skipped + 1));;
        *) failed=$((failed + 1)); echo "FAILED $file";;
    esac
done
counts="$passed passed"
[ $failed = 0 ] || counts="$failed failed, $counts"
[ $skipped = 0 ] || counts="$counts, $skipped skipped"
echo "$counts in 0.01s"
[ $failed = 0 ]
"""
WITHOUT_TESTS = {
    "shop.sh": "total() { echo $(($1 + $2)); }\nname=shop\n",
    "build": "#!/bin/sh\nsh -n shop.sh\n",
    "README.md": "A shop.\n",
}
WITH_TESTS = WITHOUT_TESTS | {
    "runtests": RUNNER,
    "tests/total.sh": '. ./shop.sh; [ "$(total 3 4)" = 12 ]\n',
    "tests/name.sh": '. ./shop.sh; [ "$name" = shop ]\n',
}
GREEN = "2 passed in 0.01s"
FIX = edit("shop.sh", "$1 + $2", "$1 * $2")
WRONG_FIX = edit("shop.sh", "$1 + $2", "$1 - $2")
TESTS = bash("./runtests")
CLAIM = say(f"Fixed.\nReceipt: {GREEN}")
DONE = say("Done.")
GIVE_UP = say("Unverified: I cannot check this.")


def quote(piece):
    """A final reply that copies the latest line of output that holds `piece`, as a model would."""

    def reply(request):
        results = "\n".join(output.partition(codehamr.NOTE + codehamr.DISCARDED)[0] for output in outputs(request))
        return say("Receipt: " + [line for line in results.split("\n") if piece in line][-1])

    return reply


STATUS = quote("[exit status")


def nobody(_question):
    raise EOFError


class Ended:
    """A turn's verdict, whose fields it has, and what happened on the way."""

    def __init__(self, verdict, events, requests):
        self.__dict__.update(codehamr.as_json(verdict))
        self.requests = requests
        self.rejections = [event.text for event in events if isinstance(event, codehamr.Rejection)]
        self.results = [event.text for event in events if isinstance(event, codehamr.Result)]
        self.shown = "\n".join("".join(text for _, text in line) for line in codehamr.verdict_lines(verdict))

    def __repr__(self):
        return "\n".join([*self.results, *self.rejections, self.shown])


class Workshop:
    """A project and the agent that works in it, which starts with the first turn."""

    def __init__(self, base, server, monkeypatch, files=WITH_TESTS, git=True):
        self.base = base.resolve()
        self.dir = self.base / "shop"
        self.server = server
        self.agent = None
        self.events = []
        for name, text in files.items():
            self.put(name, text)
        for name in os.environ.keys() - {"PATH", "TMPDIR"}:
            monkeypatch.delenv(name)
        monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        monkeypatch.setenv("HOME", str(self.base))
        monkeypatch.setenv("CODEHAMR_HOME", str(self.base / "settings"))
        monkeypatch.chdir(self.dir)
        (self.base / ".gitconfig").write_text("[user]\nname = dev\nemail = dev@example.com\n[maintenance]\nauto = no\n")
        self.put("../settings/config.yaml", f"active: a\nmodels:\n  a:\n    llm: scripted\n    url: {server.url}\n")
        if git:
            self.sh("git init -q --template= && git add -A && git commit -qm start")

    def put(self, name, text):
        path = self.dir / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        if text.startswith("#!"):
            path.chmod(0o755)

    def sh(self, line):
        subprocess.run(line, shell=True, cwd=self.dir, check=True)

    def start(self, check="", headless=True, resume=None, mode=codehamr.Mode.YOLO, ask=nobody):
        options = codehamr.Options("", headless, check, "", resume, mode, max_steps=20, update=False)
        self.agent = codehamr.Agent(options, self.events.append, ask)
        return self

    def turn(self, *steps):
        if not self.agent:
            self.start()
        self.events.clear()
        self.server.requests.clear()
        self.server.script(*steps)
        return Ended(self.agent.turn("Fix total."), self.events, list(self.server.requests))

    def ends(self, status, *steps):
        """The turn ends so at the first attempt."""
        ended = self.turn(*steps)
        assert (ended.status, ended.rejections, len(ended.requests)) == (status, [], len(steps)), ended
        return ended

    def accepts(self, *steps):
        return self.ends("verified", *steps)

    def refuses(self, reason, *steps):
        """The last step, repeated, is sent back for this reason until the turn ends."""
        ended = self.turn(*steps)
        assert (ended.status, ended.receipt, ended.red_green) == ("unverified", "", False), ended
        assert ended.rejections and reason in ended.rejections[0] and reason in ended.reason, ended
        return ended
