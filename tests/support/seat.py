"""The line mode inside the test's own process, so that a test can act between lines and lower a limit."""

import contextlib
import io
import os
import sys
from unittest import mock

import codehamr
from project import GIVE_UP


class Seat:
    """One run of the program in a project. A second Seat with `--resume` stands for a later run."""

    def __init__(self, project, *flags, folder=""):
        self.project, self.folder = project, project.dir / folder
        with self.inside(), mock.patch.object(sys, "argv", ["codehamr", "--yolo", *flags]):
            front = codehamr.Plain()
            agent = codehamr.Agent(codehamr.parse_options(), front.emit, front.ask)
            self.conversation = codehamr.Conversation(agent, front)

    @contextlib.contextmanager
    def inside(self):
        former = os.getcwd()
        os.chdir(self.folder)
        try:
            with mock.patch.dict(os.environ, self.project.env, clear=True):
                yield
        finally:
            os.chdir(former)

    def enter(self, line):
        """Returns what the program prints in answer."""
        entry = codehamr.Entry(line, was_typed=True)
        with self.inside(), contextlib.redirect_stdout(io.StringIO()) as shown:
            codehamr.guarded(self.conversation.front, lambda: self.conversation.handle(entry))
        return shown.getvalue()

    def turn(self, *steps):
        """The model takes these steps and gives up, which ends any turn at once."""
        self.project.server.script(*steps, GIVE_UP)
        shown = self.enter("Go on.")
        assert "the model says" in shown, shown
        return shown

    def undo(self):
        return self.enter("/undo")

    def result_of(self, *steps):
        """What the last call of such a turn returns to the model."""
        self.turn(*steps)
        return self.project.results[-1]
