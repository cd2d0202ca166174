"""What the module's header promises an auditor: the order of sections, and one home for each side effect."""

import ast
import bisect
import re

import pytest

from project import SCRIPT

SOURCE = SCRIPT.read_text("utf-8")
TREE = ast.parse(SOURCE)
HEADER = ast.get_docstring(TREE)
BANNERS = {
    number: (int(found[1]), found[2])
    for number, line in enumerate(SOURCE.split("\n"), 1)
    if (found := re.match(r"# ━━ (\d+) (.+?) ━", line))
}


def section_of(node):
    return bisect.bisect(list(BANNERS), node.lineno)


def defined_by(statement):
    if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
        return [statement.name]
    return [node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def users_of(pattern):
    """The top-level definitions that make a call which matches the pattern."""
    return {
        name
        for statement in TREE.body
        for node in ast.walk(statement)
        if isinstance(node, ast.Call) and re.search(pattern, ast.unparse(node))
        for name in defined_by(statement)
    }


def test_the_header_lists_the_sections_as_they_are():
    listed = re.findall(r" (\d+) ([A-Z]\w*(?: [a-z]+)*)", HEADER)
    assert sorted((int(number), title) for number, title in listed) == list(BANNERS.values())


def test_each_section_uses_only_those_above_it():
    homes = {name: section_of(statement) for statement in TREE.body for name in defined_by(statement)}
    early = []
    for statement in TREE.body:
        nodes = list(ast.walk(statement))
        local = {node.arg for node in nodes if isinstance(node, ast.arg)}
        local |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        local |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        used = {node.id for node in nodes if isinstance(node, ast.Name)} - local
        early += [(statement.lineno, name) for name in used if homes.get(name, 0) > section_of(statement)]
    assert early == []


EFFECTS = {
    "starting a process": (r"^(subprocess\.|os\.(system|popen|exec|spawn|posix_spawn|fork|startfile))", {"spawn"}),
    "what is started": (r"^spawn\(", {"git", "run_shell", "kill_tree", "update"}),
    "connecting": (r"^(urllib\.|http\.client\.|socket\.(socket\(|create))", {"open_url"}),
    "reaching a host": (r"^open_url\(", {"download"}),
    "who reaches a host": (r"^(download|fetch)\(", {"fetch", "Client", "release_file"}),
    "writing": (
        r"^[\w.]*(open\(.*'[wxa]\+?b?'|write_(text|bytes)\()|^shutil\.(?!which)",
        {"write_whole", "append_line"},
    ),
    "who writes": (
        r"^(write_whole|append_line)\(",
        {"Places", "Config", "Watcher", "Session", "Agent", "Conversation", "announce_update", "update"},
    ),
    "running text as code": (r"^(eval|exec|compile|pickle\.\w+|yaml\.(unsafe_|full_)?load)\(", set()),
}


@pytest.mark.parametrize(("pattern", "homes"), EFFECTS.values(), ids=EFFECTS)
def test_each_side_effect_has_the_homes_that_the_header_names(pattern, homes):
    assert users_of(pattern) == homes


def test_the_header_names_every_host():
    hosts = set(re.findall(r"https?://([a-z][\w.-]+)", SOURCE)) - {"host"}  # from the example in a message
    assert hosts == set(re.findall(r"https?://([\w.-]+)", HEADER)) == {"localhost", "openrouter.ai"}


def test_the_header_names_every_file_of_the_programs_own():
    names = set(re.findall(r"\.(?:own|users)\(f?\"([\w.-]+)", SOURCE))
    assert len(names) >= 6
    assert [name for name in names if name not in HEADER] == []


def test_the_header_names_every_git_command():
    commands = set(re.findall(r"\bgit\([\w.]+, \"([\w-]+)", SOURCE))
    assert commands == set(re.findall(r"git ([a-z]+-[a-z]+)", HEADER)) != set()


def test_the_agent_knows_nothing_of_the_terminal():
    loop = next(number for number, title in BANNERS.values() if title == "Agent loop")
    core = "\n".join(ast.unparse(statement) for statement in TREE.body if 0 < section_of(statement) <= loop)
    assert re.findall(r"sys\.std\w+|\bimport (?:curses|termios)|(?<![\w.])(?:print|input)\(", core) == []
