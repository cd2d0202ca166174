import pytest

from project import Project
from server import ModelServer


@pytest.fixture
def server():
    with ModelServer() as started:
        yield started
    assert not started.faults


@pytest.fixture
def project(tmp_path_factory, server):
    return Project(tmp_path_factory.mktemp("case").resolve(), server)
