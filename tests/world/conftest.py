import os

import pytest

import codehamr
from project import Project


@pytest.fixture
def enter(monkeypatch):
    """Gives this process a project's directory and environment, so that a test can call part 1."""
    monkeypatch.setattr(codehamr, "KEYS_MET", set())

    def enter(project):
        for name in os.environ.keys() - {"PYTEST_CURRENT_TEST", "TMPDIR"}:
            monkeypatch.delenv(name)
        for name, value in project.env.items():
            monkeypatch.setenv(name, value)
        monkeypatch.chdir(project.dir)
        return project

    return enter


class NoServer:
    url = "http://model.invalid"


@pytest.fixture
def here(tmp_path, enter):
    """A project without git or a server, which this process has entered."""
    return enter(Project(tmp_path.resolve(), NoServer, git=False))
