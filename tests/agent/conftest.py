import os
import signal
from unittest import mock

import pytest

import codehamr
from inprocess import LocalProject
from turns import WITH_TESTS, Workshop

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM)


@pytest.fixture
def local(tmp_path_factory, server, monkeypatch):
    """Like `project`, but in this process, with no git repository and no pause before a retry."""
    base = tmp_path_factory.mktemp("case").resolve()
    handlers = {number: signal.getsignal(number) for number in SIGNALS}
    monkeypatch.chdir(base)
    monkeypatch.setattr(codehamr, "KEYS_MET", set())
    monkeypatch.setattr(codehamr, "RETRY_SECONDS", (0,) * len(codehamr.RETRY_SECONDS))
    with mock.patch.dict(os.environ):
        yield LocalProject(base, server)
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def make(tmp_path, server, monkeypatch):
    return lambda files=WITH_TESTS, git=False: Workshop(tmp_path, server, monkeypatch, files, git)


@pytest.fixture
def shop(make):
    return make()


@pytest.fixture(params=["git", "no git"])
def either(make, request):
    return make(git=request.param == "git")
