"""The scratch project, with the agent run inside the test's process. That saves the start of Python and of git."""

import io
import os
import shlex
import sys
from unittest import mock

import codehamr
from project import Project, Result
from server import read


def nobody(_question):
    raise EOFError


class LocalProject(Project):
    """Takes over the environment and the current directory. The `local` fixture puts them back."""

    def __init__(self, base, server):
        super().__init__(base, server, git=False)
        os.environ.clear()
        os.environ.update(self.env)
        os.chdir(self.dir)
        self.env = os.environ
        self.events = []

    def run(self, *steps, flags="--yolo --json -p", prompt="Fix total()."):
        """One headless turn, from its command line to its exit status."""
        if steps:
            self.server.script(*steps)
        arguments = ["codehamr", *shlex.split(flags), prompt]
        out = io.StringIO()
        err = io.StringIO()
        with mock.patch.multiple(sys, argv=arguments, stdin=None, stdout=out, stderr=err):
            code = codehamr.run(codehamr.Headless("--json" in arguments))
        return Result(code, out.getvalue(), err.getvalue())

    def agent(self, *steps, resume=None, check="", ask=None, listener=None, max_steps=300):
        """The agent of an interactive session. Without `ask`, it approves everything."""
        if steps:
            self.server.script(*steps)
        mode = codehamr.Mode.ASK if ask else codehamr.Mode.YOLO
        options = codehamr.Options("", False, check, "", resume, mode, max_steps, update=False)

        def emit(event):
            self.events.append(event)
            if listener:
                listener(event)

        return codehamr.Agent(options, emit, ask or nobody)

    def talk(self, *steps, prompts):
        """A turn for each prompt, in one session. Returns their verdicts."""
        agent = self.agent(*steps)
        return [agent.turn(prompt) for prompt in prompts]

    def reading(self, count, lines=60):
        """Steps that each read a file of their own."""
        for number in range(count):
            self.put(f"chapter{number}", f"chapter {number} goes on in plain, simple words\n" * lines)
        return [read(f"chapter{number}") for number in range(count)]

    @property
    def notices(self):
        """All that an `agent` has told the user so far."""
        return "\n".join(event.text for event in self.events if isinstance(event, codehamr.Notice))
