import os

import pytest

import codehamr


@pytest.fixture
def canvas(monkeypatch):
    """An xterm of 80 by 24 that needs no terminal."""
    codes = {name: f"\x1b[{code}" for name, code in codehamr.XTERM.items()}
    with monkeypatch.context() as patch:
        patch.setattr(codehamr, "terminfo", codes.copy)
        patch.setattr(os, "get_terminal_size", lambda *_: (80, 24))
        patch.delenv("NO_COLOR", raising=False)
        return codehamr.Canvas()
