"""Writes docs/session.svg: what the real program draws in a terminal emulator, with a scripted model."""

import itertools
import tempfile
from html import escape
from pathlib import Path

from project import SCRIPT, Project
from screen import Screen
from server import ModelServer, bash, edit, outputs, say

COLUMNS, CELL, ROW, MARGIN = 84, 8.4, 19, 16
PAPER = "#16181d"
INK = {"default": "#dcdfe4", "red": "#f07178", "green": "#8fd17f", "brown": "#e5c07b", "cyan": "#5ccfe6"}
TESTS = """\
from shop import total

def test_nothing(): assert total(0, 3) == 0
def test_pair(): assert total(2, 2) == 4
def test_dozen(): assert total(3, 4) == 12
"""
TEST = bash("pytest -q --tb=no")
STEPS = [
    edit("shop.py", "price + count", "price ** count"),
    say("Done, all tests pass.\nReceipt: 3 passed"),
    TEST,
    edit("shop.py", "price ** count", "price * count"),
    TEST,
    lambda request: say(f"`total()` now multiplies.\nReceipt: {outputs(request)[-1].splitlines()[-2]}"),
]


def capture():
    with tempfile.TemporaryDirectory() as scratch, ModelServer() as server:
        project = Project(Path(scratch).resolve(), server)
        server.pages["/v1/models"] = {"data": [{"id": "scripted", "context_length": 32768}]}
        project.put("pytest.ini", "[pytest]\nconsole_output_style = classic\n")
        project.put("test_shop.py", TESTS)
        project.commit()
        project.env["COLUMNS"] = "60"
        with Screen(project, *STEPS, flags="--yolo", columns=COLUMNS, lines=60) as screen:
            assert screen.turn("Fix total() in shop.py") == "VERIFIED"
            screen.until(lambda: "cancels" not in screen.live and "% of" in screen.status_row)
            return screen.cells[4:]  # the rows above name the scratch folder


def shapes(row, cells):
    column, top = 0, MARGIN + row * ROW
    for (colour, bold, faint, reverse), run in itertools.groupby(cells, lambda c: (c.fg, c.bold, c.italics, c.reverse)):
        text, left = "".join(cell.data for cell in run), MARGIN + column * CELL
        if reverse:
            yield f'<rect x="{left:g}" y="{top}" width="{len(text) * CELL:g}" height="{ROW}" fill="{INK[colour]}"/>'
        look = f'fill="{PAPER if reverse else INK[colour]}"' + ' font-weight="bold"' * bold + ' opacity=".6"' * faint
        yield f'<text x="{left:g}" y="{top + 14}" {look} xml:space="preserve">{escape(text)}</text>'
        column += len(text)


def main():
    rows = capture()
    size = f'width="{COLUMNS * CELL + 2 * MARGIN:.0f}" height="{len(rows) * ROW + 2 * MARGIN}"'
    font = 'font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" font-size="13.95"'
    parts = [f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>']
    parts.append(f'<rect {size} rx="8" fill="{PAPER}"/>')
    parts += [shape for row, cells in enumerate(rows) for shape in shapes(row, cells)]
    (SCRIPT.parent / "docs" / "session.svg").write_text("\n".join([*parts, "</svg>\n"]), "utf-8")


if __name__ == "__main__":
    main()
