"""Reads the module as an auditor would, and finds what reaches the world from below part 1.

Every list here says what is allowed, so a new import, function or method is a breach until it is listed.
"""

import ast
import bisect
import builtins
import pathlib
import re


def words(text):
    return set(text.split())


PURE_MODULES = words("""codecs collections contextlib difflib enum errno fnmatch functools gc itertools json
    operator queue re shlex stat textwrap threading time unicodedata""")
READING = words("""os.O_RDONLY os.SEEK_CUR os.R_OK os.W_OK os.X_OK os.access os.close os.environ os.fsdecode
    os.fsencode os.fstat os.listdir os.lstat os.readlink os.scandir os.sep os.stat os.urandom os.walk
    sys.maxsize sys.platform marshal.dumps marshal.loads yaml.MappingNode yaml.MarkedYAMLError yaml.SafeLoader
    yaml.YAMLError yaml.compose yaml.safe_dump yaml.safe_load yaml.scanner""")
TERMINAL_MODULES = words("argparse curses getpass msvcrt termios")
TERMINAL = words("""io.StringIO io.TextIOWrapper os.O_RDWR os._exit os.devnull os.get_terminal_size os.getppid
    os.isatty os.pipe os.read select.select signal.getsignal signal.signal sys.argv sys.executable sys.exit
    sys.stderr sys.stdin sys.stdout""")
# What is harmless only with these arguments: the start of the call, and the first part that may make it.
CALLS = {
    "os.open(folder, os.O_RDONLY)": 2,
    "os.open(os.devnull, os.O_RDWR)": 3,  # fills a closed standard stream
    "os.write(self.bell[1], ": 3,  # a pipe between two threads
    "os.kill(0, signal.SIGTSTP)": 3,  # Ctrl+Z
    "signal.pthread_kill(threading.main_thread().ident": 3,  # Ctrl+C
    "ctypes.windll.kernel32.SetDllDirectoryW(None)": 3,
    "getattr(signal, 'SIGHUP', ": 3,
    "__import__(name)": 3,  # the binary loads its late imports early
}
BUILTINS = words("""__name__ abs all any ascii bool bytearray bytes callable chr classmethod dict divmod enumerate
    filter float frozenset hash int isinstance iter len list map max min next object ord property range repr
    reversed round set slice sorted staticmethod str sum super tuple type zip""")
PATH_READS = words("""__eq__ __init__ __name__ __ne__ as_posix cwd exists expanduser glob is_absolute is_dir is_file
    is_relative_to is_symlink lstat match name parent parents parts read_bytes read_text readlink relative_to root
    stat stem suffix with_name with_suffix""")
# Some of these are missing from Path in older Pythons.
PATH_METHODS = set(dir(pathlib.Path)) | words("hardlink_to link_to copy_into move_into")

# Part 1's functions and classes that the rest may name.
HELPERS = words("""Answer Call Denied Diff Failure Job Mode Notice Question Ran Route ServerError Silence Stop Stopwatch
    background brief cause digest_of folders_down hide home_folder is_newer json_lines listed names_in
    on_this_machine origin parse_json pick resolved short_name is_secret some word_set""")
ENTRY_POINTS = {  # with the sections that use them
    "Gate": {"Tools", "Loop"},
    "Places": None,
    "Store": {"Project files", "Undo", "Loop"},
    "require_trust": {"Settings"},
    "download": {"Server"},
    "fetch": {"Server"},
    "git": {"Project files", "Undo"},
    "latest_version": {"Main"},
    "update": {"Main"},
}
# Methods that take any path, or that would get round a question.
METHODS = {"put_back": {"Undo"}, "set_aside": {"Undo"}, "writing_in": set(), "granted": set()}


def defined_by(statement):
    if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
        return {statement.name}
    names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
    return {node.id for node in names if isinstance(node.ctx, ast.Store)}


def free_names(nodes):
    """The uses of names that these nodes do not bind themselves."""
    bound = {node.arg for node in nodes if isinstance(node, ast.arg)}
    names = [node for node in nodes if isinstance(node, ast.Name)]
    bound |= {node.id for node in names if isinstance(node.ctx, ast.Store)}
    return [node for node in names if node.id not in bound]


def scopes(statement):
    """A class's members one by one, so that a field or a parameter hides no name in another member."""
    if not isinstance(statement, ast.ClassDef):
        return [list(ast.walk(statement))]
    members = [*statement.bases, *statement.decorator_list, *statement.body]
    return [list(ast.walk(member)) for member in members]


def imported_by(node):
    if isinstance(node, ast.ImportFrom):
        return {f"{node.module}.{alias.name}" for alias in node.names}
    if isinstance(node, ast.Import):
        return {ast.unparse(alias) for alias in node.names}
    return set()


class Module:
    def __init__(self, source):
        self.source = source
        self.tree = ast.parse(source)
        self.header = ast.get_docstring(self.tree)
        self.sections = self.banners(r"# ==== (\d+) (.+) ====")
        self.parts = self.banners(r"# #+ Part (\d): (.+?) #+")
        top = [statement for statement in self.tree.body if not self.part_of(statement)]
        self.imports = {name for it in top for node in ast.walk(it) for name in imported_by(node)}
        self.modules = {name.partition(".")[0] for name in self.imports}
        self.modules |= {"ctypes", "yaml", *TERMINAL_MODULES}
        self.part_1 = {
            statement.name for statement in self.statements(1) if isinstance(statement, (ast.FunctionDef, ast.ClassDef))
        }

    def banners(self, pattern):
        found = enumerate(map(re.compile(pattern).fullmatch, self.source.split("\n")), 1)
        return {line: (int(match[1]), match[2]) for line, match in found if match}

    def part_of(self, node):
        return bisect.bisect(list(self.parts), node.lineno)

    def section_of(self, node):
        return bisect.bisect(list(self.sections), node.lineno)

    def title_of(self, node):
        return list(self.sections.values())[self.section_of(node) - 1][1]

    def statements(self, *parts):
        return [statement for statement in self.tree.body if self.part_of(statement) in parts]

    def breaches(self, statement, part, title):
        """What this statement may not do in a section of part 2 or 3, as source text."""
        found = []
        for nodes in scopes(statement):
            parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
            free = set(free_names(nodes))
            for node in nodes:
                if node in free:
                    allowed = self.allows_name(node, parents, part, title)
                elif isinstance(node, ast.Attribute):
                    allowed = allows_attribute(node, parents.get(node), title)
                else:
                    late = {"yaml", *PURE_MODULES, *([*TERMINAL_MODULES, "ctypes"] * (part == 3))}
                    allowed = imported_by(node) <= late
                if not allowed:
                    found.append(ast.unparse(node if imported_by(node) else parents.get(node, node)))
        return found

    def allows_name(self, node, parents, part, title):
        name = node.id
        if name in self.part_1:
            homes = ENTRY_POINTS.get(name, set())
            return name in HELPERS or homes is None or title in homes
        if name in self.modules:
            if allows_module(name, getattr(parents.get(node), "attr", ""), part):
                return True
        elif not hasattr(builtins, name) or name in BUILTINS or name[0].isupper():
            return True
        while node in parents and not isinstance(node, ast.Call):
            node = parents[node]
        text = ast.unparse(node)
        is_listed = any(text.startswith(call) and part >= first for call, first in CALLS.items())
        return is_listed or (name == "open" and opens_to_read(node, 1))


def allows_module(name, attribute, part):
    dotted = f"{name}.{attribute}"
    if name in PURE_MODULES:
        return dotted != "codecs.open"
    is_terminal = name in TERMINAL_MODULES or dotted in TERMINAL or dotted.startswith("signal.SIG")
    return dotted in READING or dotted == "os.path" or (part == 3 and is_terminal)


def opens_to_read(call, mode_at):
    if not isinstance(call, ast.Call):
        return False
    modes = call.args[mode_at : mode_at + 1] + [it.value for it in call.keywords if it.arg == "mode"]
    return all(getattr(mode, "value", None) in ("r", "rb") for mode in modes)


def allows_attribute(node, parent, title):
    """Types are not known, so a method that Path also has is told apart by its arguments."""
    owner = ast.unparse(node.value) if node.attr in ("open", "put", "touch") else ""
    call = parent if isinstance(parent, ast.Call) and parent.func is node else None
    if node.attr in ("os", "sys"):  # as in os.path.os
        return False
    if node.attr in METHODS:
        return title in METHODS[node.attr]
    if node.attr == "put":
        return not owner.endswith("store")
    if node.attr == "open":
        return owner in ("os", "self", "self.agent") or opens_to_read(call, 0)
    if node.attr == "replace":  # a string's takes two arguments
        return bool(call) and len(call.args) >= 2
    if node.attr == "touch":  # the server's takes a request's fields and items
        return bool(call) and len(call.args) == 2 and not isinstance(call.args[0], ast.Constant)
    return node.attr in PATH_READS | {"copy", "group", "info", "walk"} or node.attr not in PATH_METHODS
