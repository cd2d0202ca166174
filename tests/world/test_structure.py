"""What the module's header promises an auditor: the order of sections, and one home for each side effect."""

import ast
import re

import pytest

import codehamr
from audit import Module, defined_by, free_names, scopes
from project import SCRIPT


@pytest.fixture(scope="module")
def module():
    return Module(SCRIPT.read_text("utf-8"))


@pytest.fixture(scope="module")
def calls(module):
    """Each call, with the top-level definition that makes it."""
    return [
        (getattr(statement, "name", ""), ast.unparse(node.func), node)
        for statement in module.tree.body
        for node in ast.walk(statement)
        if isinstance(node, ast.Call)
    ]


def paragraph(module, title):
    return re.search(rf"(?m)^{title}.*\n((?: .*\n?)+)", module.header)[1]


def test_the_header_lists_the_parts_and_sections_as_they_are(module):
    table = re.search(r"(?m)^ +Part 1:.*\n(?: .*\n)+", module.header)[0].splitlines()
    parts = list(re.finditer(r"Part (\d): (\w+(?: [a-z]+)*)", table[0]))
    assert [(int(part[1]), part[2]) for part in parts] == list(module.parts.values())
    listed = [
        (int(cell[1]), cell[2], sum(part.start() <= cell.start() for part in parts))
        for row in table[1:]
        for cell in re.finditer(r"(\d+) (\w+(?: [a-z]+)*)", row)
    ]
    real = [(*it, sum(at < line for at in module.parts)) for line, it in module.sections.items()]
    assert sorted(listed) == real
    assert [number for number, _, _ in real] == list(range(1, len(real) + 1))


def test_each_section_uses_only_those_above_it(module):
    homes = {name: module.section_of(it) for it in module.tree.body for name in defined_by(it)}
    early = [
        (node.lineno, node.id)
        for statement in module.tree.body
        for nodes in scopes(statement)
        for node in free_names(nodes)
        if homes.get(node.id, 0) > module.section_of(statement)
        and not any(isinstance(it, ast.FunctionDef) and it.name == node.id for it in nodes)
    ]
    assert early == []


def test_nothing_below_part_1_reaches_the_world_but_through_its_entry_points(module):
    """It also shows that part 2 knows no terminal: only part 3 is allowed one."""
    found = [
        f"{module.title_of(statement)}: {breach}"
        for statement in module.statements(2, 3)
        for breach in module.breaches(statement, module.part_of(statement), module.title_of(statement))
    ]
    assert found == []


def test_no_effect_is_imported_under_a_name_of_its_own(module):
    bare = [
        (node.module, alias.name)
        for statement in module.statements(0, 1)
        for node in ast.walk(statement)
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    ]
    harmless = {"__future__", "collections.abc", "pathlib", "typing", "urllib.parse"}
    assert [name for name in bare if name[0] not in harmless] == []
    assert [name for name in module.imports if " as " in name] == []


ESCAPES = """\
import subprocess
import urllib.request
import os as system
from os import remove
subprocess.run(['ls'])
http.client.HTTPConnection(host)
os.system('ls')
os.path.os.system('ls')
remove = os.unlink
system = os
import shutil; shutil.rmtree(folder)
os.open(path, os.O_RDWR)
os.write(handle, data)
os.kill(pid, signal.SIGTSTP)
open(path, 'w')
open(path, mode=mode)
codecs.open(path, 'w')
io.FileIO(path, 'w')
path.open('a')
path.write_text('')
path.replace(other)
path.touch()
path.parent.mkdir()
list(map(Path.unlink, paths))
eval(text)
getattr(os, 'system')
__import__('socket')
sys.modules['socket']
yaml.unsafe_load(text)
spawn(['ls'], folder)
run_shell(job, folder)
run_script(path, job, folder)
write_whole(path, b'')
append_line(path, '')
create(path, 'wb')
drafting(path)
make_private_folder(path)
open_url(url, None, '', 1)
replace_program(path, b'', '1')
send_signal([pid], 9)
fetch(url, 1)
git(folder, 'status')
self.store.put(path, b'')
self.store.put_back(path, None, 0, '')
self.gate.granted.add(LOOKS)""".splitlines()
TERMINAL = """\
print(text)
input()
sys.stdout.write(text)
sys.stdin.readline()
import curses
termios.tcflush(0, 0)
os.isatty(1)
signal.signal(2, handler)""".splitlines()


@pytest.mark.parametrize(("part", "title", "lines"), [(2, "Tools", ESCAPES + TERMINAL), (3, "Terminal", ESCAPES)])
def test_the_audit_notices_an_added_way_out(module, part, title, lines):
    def is_noticed(line):
        [statement] = ast.parse(f"class Added:\n  def method(self):\n    {line}").body
        return module.breaches(statement, part, title)

    assert [line for line in lines if not is_noticed(line)] == []
    assert not is_noticed("return os.path.exists(path) and path.open('rb').read().replace(a, b)")


EFFECTS = {
    "starting a process": (r"subprocess\..*|os\.(system|popen|exec|spawn|posix_|fork|startfile).*", "spawn"),
    "what is started": ("spawn", "git run_script members_of replace_program"),
    "running a script": ("run_script", "run_shell"),
    "running a command": ("run_shell", "Gate"),
    "connecting": (r"(urllib|http|socket)\..*", "open_url"),
    "reaching a host": ("open_url", "download"),
    "who reaches a host": ("download|fetch", "fetch release_file Server"),
    "who writes": (
        "write_whole|append_line|create|drafting",
        "write_whole append_line Places Store Gate replace_program",
    ),
    "running text as code": (r"eval|exec|compile|pickle\..*|yaml\.(unsafe_|full_)?load", ""),
}  # fmt: skip


@pytest.mark.parametrize(("pattern", "homes"), EFFECTS.values(), ids=EFFECTS)
def test_each_side_effect_has_the_homes_that_the_header_names(calls, pattern, homes):
    assert {home for home, name, _ in calls if re.fullmatch(pattern, name)} == set(homes.split())


def test_the_header_names_every_host(module):
    hosts = set(re.findall(r"https?://([a-z][\w.-]+)", module.source)) - {"host"}  # an example
    named = set(re.findall(r"https?://([\w.-]+)", paragraph(module, "Hosts")))
    assert hosts == named == {"localhost", "openrouter.ai"}


def test_the_header_names_every_file_of_the_programs_own(module):
    def names_under(*folders):
        return {
            node.right.value
            for node in ast.walk(module.tree)
            if isinstance(node, ast.BinOp)
            and getattr(node.left, "attr", "") in folders
            and isinstance(node.right, ast.Constant)
        }

    files = " ".join(paragraph(module, "Files").split())
    in_project = re.search(r"\.codehamr/ in the project: (.*?) the user's folder", files)[1]
    assert names_under("own_folder", "private_folder") == set(re.findall(r"[\w.]+", in_project))
    users = names_under("user_folder")
    assert {"trusted", "undo"} <= users <= set(re.findall(r"[\w.-]+", files.partition("user's folder")[2]))
    assert f"{codehamr.KEEP_DAYS} days and up to {codehamr.MAX_STORE_BYTES >> 30} GiB" in files


def test_the_header_names_every_git_command(module, calls):
    """One call gives no fixed command: it repeats the model's look."""
    commands = [call.args[1:] for _, name, call in calls if name == "git"]
    varying = {ast.unparse(words[0]) for words in commands if not isinstance(words[0], ast.Constant)}
    assert varying == {"words[1]"}
    fixed = [
        [it.value for it in words[:2] if isinstance(it, ast.Constant)]
        for words in commands
        if isinstance(words[0], ast.Constant)
    ]
    used = {" ".join(words) if words[0] == "branch" else words[0] for words in fixed}
    named = re.search(r"git, only to read: (.*?);", " ".join(paragraph(module, "Processes").split()))
    assert used == set(named[1].split(", "))
