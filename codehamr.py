#!/usr/bin/env python3
# /// script
# requires-python = ">=3.9"
# dependencies = ["PyYAML>=5.1"]
# ///
"""codehamr: a terminal coding agent for local models that cannot say "done" without a receipt.

A turn runs from a prompt to its verdict. A step is one model request with its tool calls. The project is the directory
the program was started in. Each section uses only those above it; all that the model can do is in 1 to 17.

     1 Basics                      9 Project files              17 Agent loop
     2 What the model is told     10 Kinds of command           18 Lines and plain mode
     3 Settings files             11 Tracing                    19 Keys and editor
     4 Profiles and trust         12 Shell                      20 Screen
     5 Network                    13 Permission                 21 Terminal
     6 Responses client           14 Receipts                   22 Conversation
     7 Call repair                15 Sessions                   23 Updates
     8 File tools                 16 Context                    24 Main

Hosts contacted, all through `download`:
    the active profile's URL; by default http://localhost:11434
    https://openrouter.ai, if chosen at the first run
    the release location, by release builds and --update
Files written, all through `write_whole` and `append_line`:
    what the model writes or edits, once approved
    .codehamr/ in the project: config.yaml, .gitignore, byproducts, history, log.txt, sessions/
    the user's folder: config.yaml, trusted, latest-version
    the program itself, by --update
Processes started, all through `spawn`:
    bash or sh, for approved commands and the pinned check (on Windows, taskkill ends them)
    git ls-files and git check-ignore, to learn which files belong to the project
    a downloaded update, with --version
"""

from __future__ import annotations

import argparse
import codecs
import contextlib
import difflib
import functools
import itertools
import json
import os
import queue
import re
import select
import shutil
import signal
import stat
import sys
import threading
import time
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Callable, NamedTuple, NoReturn, TypeVar
from urllib.parse import urljoin, urlsplit

if sys.platform != "win32":
    import termios
if TYPE_CHECKING:  # slow imports wait in the functions that need them, so that the first key echoes at once
    import http.client
    import socket
    import ssl
    import subprocess

    import yaml

# ━━ 1 Basics ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# Limits, and the only code that writes a file or starts a process.

VERSION = "0.1.0"
RELEASES_URL = ""

MIB = 1 << 20
MAX_EDIT_BYTES = 32 * MIB  # an edit holds the file in memory several times over
MAX_EVENT_BYTES = 16 * MIB  # one stream event, or one model list
MAX_PROMPT_BYTES = 16 * MIB  # four times what the largest windows hold
MAX_SETTINGS_BYTES = MIB // 4  # config.yaml, .env and AGENTS.md
MAX_REPLY_TOKENS = 16_384
MAX_REJECTIONS = 3
MAX_STALLS = 5  # steps that brought nothing new
RETRY_SECONDS = (0.5, 1, 2, 4, 8)
COMMAND_SECONDS, MAX_COMMAND_SECONDS = 120, 3600

Json = dict[str, Any]
Emit = Callable[..., None]  # emit(type, **fields)
Ask = Callable[[str], str]  # puts a question and returns the answer; EOFError if there is nobody to ask
T = TypeVar("T")

SECRETS: set[str] = set()  # every key this process has met
HIDDEN = "[key hidden by codehamr]"
STAND_IN = rf"{re.escape(HIDDEN)}|\[… (?:[\d,]+ (?:more )?bytes|dropped) [a-z …]+\]"  # marks for text that was left out


class Failure(Exception):
    """Something went wrong, and the message says what to do about it."""


def pick(kind: type[T], value: Any, *path: str) -> T:
    """Follows keys into foreign JSON. Anything absent or of another type reads as that type's empty value."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, kind) else kind()


def parse_json(text: str | bytes) -> Any:
    try:
        return json.loads(text, strict=False)  # models put raw newlines in strings
    except (ValueError, RecursionError):
        return None


def hide(text: str) -> str:
    for secret in tuple(SECRETS):
        text = text.replace(secret, HIDDEN)
    return text


def brief(text: str, length: int = 100) -> str:
    line = " ".join(hide(text)[: length * 4].split())
    return line if len(line) <= length else line[: length - 1] + "…"


def some(names: list[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def cause(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error) or type(error).__name__


def resolved(path: Path) -> Path:
    return Path(os.path.realpath(path))


def background(work: Callable[[], object]) -> threading.Thread:
    def run() -> None:
        if sys.platform != "win32":  # only the main thread can act on a signal, so none may go elsewhere
            signal.pthread_sigmask(signal.SIG_BLOCK, set(range(1, 32)) - {signal.SIGTTIN, signal.SIGTTOU})
        work()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread


def write_whole(path: Path, data: bytes, mode: int = 0o666) -> None:
    """Lands whole or not at all. An existing file keeps its mode and owner."""
    draft = path.with_name(f".{os.urandom(6).hex()}.codehamr-tmp")
    old = path.stat() if path.exists() else None
    try:
        with open(draft, "xb", opener=functools.partial(os.open, mode=0o600 if old else mode)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if old:
            with contextlib.suppress(OSError, AttributeError):  # only root may, and Windows has no owners
                os.chown(draft, old.st_uid, old.st_gid)
            draft.chmod(stat.S_IMODE(old.st_mode))
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def append_line(path: Path, line: str) -> None:
    """One write to a private file, which starts a fresh line if the last one was torn."""
    with open(path, "a+b", opener=functools.partial(os.open, mode=0o600)) as file:
        file.seek(max(file.tell() - 1, 0))
        torn = file.read(1) not in (b"", b"\n")
        file.write((b"\n" if torn else b"") + hide(line).encode(errors="replace") + b"\n")


def json_lines(path: Path) -> Iterator[Any]:
    """A damaged line reads as None and costs no other line. A file behind a link reads as empty."""
    if path.is_file() and resolved(path) == path:
        with path.open("rb") as file:
            yield from map(parse_json, file)


def spawn(arguments: list[str], folder: Path, **options: Any) -> subprocess.Popen[bytes]:
    """The child has its own session, no terminal and no input, and nothing it runs opens an editor or a pager."""
    import subprocess

    quiet = dict.fromkeys(("EDITOR", "VISUAL", "GIT_EDITOR", "GIT_SEQUENCE_EDITOR"), "true")
    quiet |= {"PAGER": "cat", "GIT_PAGER": "cat", "GIT_TERMINAL_PROMPT": "0", "PWD": str(folder)}
    quiet["PYTHONDONTWRITEBYTECODE"] = "1"  # or a same-sized edit within a second is tested from the old bytecode
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, **options}
    return subprocess.Popen(arguments, cwd=folder, env=os.environ | quiet, start_new_session=True, **options)


# ━━ 2 What the model is told ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# Every token here is read at the start of every session. The rest is taught in results and rejections, when needed.

SYSTEM_PROMPT = """\
You are codehamr, a coding agent. Use the tools to finish the task yourself. Read before you edit, keep changes \
small and surgical, use relative paths, and answer briefly.
For a bug, first run a check that fails, then fix it and run the same check again. Never weaken a test to pass it.
If you changed files, run a real check (tests, build or the program; never echo, cat or grep) after the last change, \
and end your final reply with:
Receipt: <a line copied exactly from that check's output>
If no check can pass, end with:
Unverified: <the reason>
If you changed nothing, just answer."""

PINNED = "No receipt is needed here. When you finish, the program runs this check, which must pass:"
UNPINNED = "No check is pinned any more, so a change needs a receipt."
NOTE = "[codehamr] "  # marks what the program, not the user, says to the model
EMPTY = "Your reply was empty. Call one of the four tools, or give your final answer as text."
REPEATED = f"{NOTE}You already made this call and got this result. Do something else, or finish.\n"


def schema(name: str, description: str, *required: str, optional: tuple[str, ...] = ()) -> Json:
    """Required parameters are strings and optional ones integers."""
    properties = {key: {"type": "string" if key in required else "integer"} for key in (*required, *optional)}
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "name": name, "description": description, "strict": False, "parameters": parameters}


TOOLS = [
    schema("bash", "Run a command in a fresh shell. timeout is in seconds (120).", "command", optional=("timeout",)),
    schema("read_file", "Read a file from line offset, or list a folder.", "path", optional=("offset", "limit")),
    schema("write_file", "Create or overwrite a file.", "path", "content"),
    schema("edit_file", "Replace old_string, which must match exactly once.", "path", "old_string", "new_string"),
]
PARAMETERS = {tool["name"]: tool["parameters"] for tool in TOOLS}


def message(role: str, text: str) -> Json:
    return {"type": "message", "role": role, "content": text}


# ━━ 3 Settings files ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# Where settings live, and how their text is read and changed. No link in a project is followed out of it.

DEFAULT_WINDOW = 262_144
FIRST_CONFIG = f"""\
active: local
models:
    local:
        llm: qwen3.8:27b
        url: http://localhost:11434
        key: ""
        context_size: {DEFAULT_WINDOW}
"""
PROFILE_KEYS = {"llm": str, "url": str, "key": str, "context_size": int, "max_tokens": int, "extra": dict}
CONFIG_KEYS = {"active": str, "models": {"*": PROFILE_KEYS}, "logging": bool, "check": str}


class Places:
    """The project, the repository around it (else the project again), and the user's folder."""

    def __init__(self) -> None:
        try:
            self.project = resolved(Path.cwd())
        except OSError:
            raise Failure("The current directory no longer exists. Change to one that does.") from None
        upwards = (self.project, *self.project.parents)
        self.root = next((folder for folder in upwards if os.path.exists(folder / ".git")), self.project)
        configs = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        self.home = resolved(Path(os.path.expanduser(os.environ.get("CODEHAMR_HOME") or Path(configs, "codehamr"))))
        self.own_folder = self.project / ".codehamr"
        self.user_config, self.project_config = self.home / "config.yaml", self.own_folder / "config.yaml"

    def read(self, path: Path, errors: str = "strict") -> str:
        """A settings file, or "" if there is none. Only the user's own may be a link to somewhere else."""
        if not os.path.isfile(path):
            return ""
        bounds = self.project if path.is_relative_to(self.project) else self.root
        if path.parent != self.home and not resolved(path).is_relative_to(bounds):
            raise Failure(f"{path} is a link out of the project, so it is not read. Replace it with a copy.")
        if path.stat().st_size > MAX_SETTINGS_BYTES:
            raise Failure(f"{path} is larger than the limit of {MAX_SETTINGS_BYTES // 1024} KiB.")
        try:
            return path.read_bytes().decode(errors=errors)
        except UnicodeError:
            raise Failure(f"{path} is not UTF-8 text. Save it as UTF-8.") from None

    def own(self, name: str) -> Path:
        """A path under .codehamr/, which is private, ignores itself in git and holds no links."""
        folder = self.own_folder
        if resolved(folder / name) != folder / name:
            raise OSError(f"{folder / name} is reached through a link")
        for parent in (folder, (folder / name).parent):
            parent.mkdir(mode=0o700, exist_ok=True)
        if not os.path.lexists(folder / ".gitignore"):
            write_whole(folder / ".gitignore", b"*\n")
        return folder / name

    def users(self, name: str) -> Path:
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        return resolved(self.home / name)


def parse_config(text: str, path: Path) -> Json:
    """Checks the file against CONFIG_KEYS. It works on YAML's nodes, which know their line and their own spelling."""
    import yaml

    def fail(node: yaml.Node, problem: str) -> NoReturn:
        raise Failure(f"{path}, line {node.start_mark.line + 1}: {problem}")

    @functools.cache
    def size(node: Any) -> int:
        """Aliases let a few lines stand for any amount of text."""
        content = node if isinstance(node, tuple) else node.value  # a mapping holds pairs of nodes
        return len(content) + (0 if isinstance(content, str) else sum(map(size, content)))

    def section(node: yaml.MappingNode, shape: Json) -> Json:
        written = [key.value for key, _ in node.value]
        loader.flatten_mapping(node)
        found = {}
        for key, value in node.value:
            name = convert(key, str, "a key")
            if name not in shape and "*" not in shape:
                aside = " (request fields go under 'extra')" if "extra" in shape else ""
                nearest = difflib.get_close_matches(name.lower(), shape, 1, 0)[0]
                fail(key, f"unknown key '{brief(name, 24)}'; the nearest known one is '{nearest}'{aside}")
            if name in found and written.count(name) > 1:
                fail(key, f"'{name}' is given twice")
            if value.value != "" and not value.tag.endswith(":null"):
                found[name] = convert(value, shape.get(name) or shape["*"], name)
        return found

    def convert(node: yaml.Node, shape: Any, name: str) -> Any:
        if shape not in (str, int, bool):
            if not isinstance(node, yaml.MappingNode):
                fail(node, f"{name} must be a mapping, with one indented 'key: value' a line")
            if shape is not dict:
                return section(node, shape)
            try:
                return json.loads(json.dumps(loader.construct_document(node)))
            except (ValueError, TypeError, LookupError, AttributeError):
                fail(node, f"{name} holds a value that JSON has no form for; put it in quotes")
        if not isinstance(node, yaml.ScalarNode):
            fail(node, f"{name} must be a single value; put it in quotes")
        word = node.value.strip()
        if shape is int:
            if not re.fullmatch(r"[-+]?\d{1,12}([_,]\d{3}){0,3}", word):
                fail(node, f"{name} must be a whole number, such as 32768")
            return max(int(word.replace(",", "")), 0)
        if shape is bool and word.lower() not in loader.bool_values:
            fail(node, f"{name} must be true or false")
        return loader.bool_values[word.lower()] if shape is bool else word

    try:
        loader: Any = yaml.SafeLoader(text)
        top = loader.get_single_node()
        if top and size(top) > 2 * MAX_SETTINGS_BYTES:
            fail(top, "its aliases expand to too much text")
        return dict(convert(top, CONFIG_KEYS, "the file")) if top and top.value else {}
    except yaml.MarkedYAMLError as error:
        mark = (isinstance(error, yaml.scanner.ScannerError) and error.context_mark) or error.problem_mark
        line = mark.line + 1 if mark else 1
        raise Failure(f"{path}, line {line}: {error.problem}. Check the indentation and quotes.") from None
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError) as error:
        raise Failure(f"{path}: {brief(str(error))}") from None


def with_value(text: str, keys: list[str], value: Any) -> str:
    """The YAML text with one scalar replaced or one entry added, and every other byte as it was."""
    import yaml

    newline = "\r\n" if "\r\n" in text else "\n"
    node: Any = yaml.compose(text, yaml.SafeLoader)
    entry = None
    while keys and isinstance(node, yaml.MappingNode):
        if not (found := [pair for pair in node.value if pair[0].value == keys[0]]):
            break
        (entry, node), keys = found[-1], keys[1:]
    for key in reversed(keys):
        value = {key: value}
    flow = yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, sort_keys=False, width=MIB)[1:-2]
    if isinstance(node, yaml.ScalarNode) and entry:
        start = node.start_mark.index
        end = start + len(text[start : node.end_mark.index].rstrip())
        return text[:start] + (flow if end > start else f" {flow}") + text[end:]
    if node and getattr(node, "flow_style", False):
        at = node.start_mark.index + 1
        return text[:at] + flow[1:-1] + (", " if node.value else "") + text[at:]
    block = yaml.safe_dump(value, allow_unicode=True, sort_keys=False, indent=4, width=MIB).splitlines()
    indent = " " * node.value[0][0].start_mark.column if isinstance(node, yaml.MappingNode) else ""
    end = node.end_mark.index if node else len(text)
    at = text.index("\n", entry.end_mark.index) + 1 if entry else end
    head = text[:at] if text[:at][-1:] in "\n\ufeff" else text[:at] + newline
    return head + "".join(indent + line + newline for line in block) + text[at:]


def parse_dotenv(text: str) -> dict[str, str]:
    line = r"""^[ \t\ufeff]*(?:export[ \t]+)?(\w+)[ \t]*=[ \t]*(?:"([^"]*)"|'([^']*)'|(.*))"""
    found = re.findall(line, text.replace("\r\n", "\n").replace("\r", "\n"), re.M)
    return {name: double or single or re.split(r"(?:^|\s)#", bare)[0].strip() for name, double, single, bare in found}


def parse_duration(text: str) -> float:
    """Seconds, from a number or from Go's notation; 0 if it is neither."""
    units = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
    part = rf"(\d{{1,12}}(?:\.\d*)?|\.\d+)({'|'.join(units)})"
    text = re.sub(r"^[\d.]+$", r"\g<0>s", text.strip())
    valid = re.fullmatch(f"(?:{part})+", text)
    return sum(float(number) * units[unit] for number, unit in re.findall(part, text)) if valid else 0


def number_from_environment(name: str, parse: Callable[[str], float], example: str) -> float:
    """0 if the variable is not set."""
    text = os.environ.get(name, "").strip()
    with contextlib.suppress(ValueError):
        if not text or parse(text) > 0:
            return parse(text) if text else 0
    raise Failure(f"{name} is '{brief(text, 40)}'. Give a positive value, such as {example}.")


# ━━ 4 Profiles and trust ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# Turns both folders' settings into one profile. What came with a repository gets no key and no connection unasked.

VARIABLE = re.compile(r"\$\{(\w+)\}")


def origin(url: str) -> tuple[str, str, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)


def on_this_machine(url: str) -> bool:
    return bool(re.fullmatch(r"localhost|127(\.\d{1,3}){3}|::1|0\.0\.0\.0", origin(url)[1]))


class Profile(NamedTuple):
    """A profile with its variables read and the environment's overrides applied."""

    name: str
    model: str
    url: str  # ends in /v1
    key: str
    window: int
    max_tokens: int
    extra: Json


class Config:
    """The project's file laid over the user's."""

    def __init__(self, places: Places) -> None:
        self.places = places
        paths = (places.user_config, places.project_config)
        self.user, self.project = (parse_config(places.read(path), path) for path in paths)
        self.is_new = not any(map(os.path.lexists, paths))
        if self.is_new:
            self.project = parse_config(FIRST_CONFIG, places.project_config)
            with contextlib.suppress(OSError):  # the session says so when it cannot be saved either
                write_whole(places.own("config.yaml"), FIRST_CONFIG.encode(), 0o600)
        self.profiles: dict[str, Json] = self.user.get("models", {}) | self.project.get("models", {})
        settings = self.user | self.project
        self.active: str = settings.get("active") or next(iter(self.profiles), "local")
        self.check: str = settings.get("check", "")
        self.logging: bool = settings.get("logging", False)
        for fields in self.profiles.values():
            with contextlib.suppress(Failure, OSError):  # that is an error only once the profile is used
                self.key_of(fields)

    def key_of(self, fields: Json) -> str:
        key = self.expand(fields.get("key", ""))
        if len(key) >= 12:  # shorter ones are stand-ins such as "ollama", and ordinary words
            SECRETS.add(key)
        return key

    def source(self, name: str) -> Path:
        in_users = name in self.user.get("models", {}) and name not in self.project.get("models", {})
        return self.places.user_config if in_users else self.places.project_config

    def expand(self, text: str) -> str:
        def value(match: re.Match[str]) -> str:
            dotenv = self.places.project / ".env"
            found = os.environ.get(match[1]) or parse_dotenv(self.places.read(dotenv, "replace")).get(match[1])
            if not found:
                raise Failure(f"The variable {match[1]} is not set. Export it, or add {match[1]}=... to .env (UTF-8).")
            return found.strip()

        return VARIABLE.sub(value, text)

    def profile(self, name: str, confirm: Ask | None, model: str = "", url: str = "") -> Profile:
        """`model` and `url` override the file. With no `confirm`, everything is trusted."""
        if name not in self.profiles:
            known = some(list(self.profiles)) or "none; add one under 'models:'"
            raise Failure(f"{self.source(name)}: there is no profile '{name}'. Profiles: {known}.")
        fields: Json = self.profiles[name] | {key: value for key, value in (("llm", model), ("url", url)) if value}
        where = f"{self.source(name)}, profile '{name}'"
        if missing := [key for key in ("llm", "url") if key not in fields]:
            raise Failure(f"{where}: '{missing[0]}' is missing.")
        base = self.expand(fields["url"]).rstrip("/")
        try:
            if not re.fullmatch(r"https?://[^\s/@?#]+(/[!-~]*)?", base) or not origin(base)[1]:
                raise ValueError
        except ValueError:
            raise Failure(f"{'CODEHAMR_URL' if url else where}: the url must look like http://host:port") from None
        variables = VARIABLE.findall(f"{self.profiles[name].get('llm')} {fields['url']} {fields.get('key')}")
        cloned = self.source(name) == self.places.project_config and (variables or not (url or on_this_machine(base)))
        if confirm and (cloned or any(not os.environ.get(found) for found in VARIABLE.findall(fields["url"]))):
            self.require_trust({"url": fields["url"], "host": urlsplit(base).netloc, "variables": variables}, confirm)
        key = self.key_of(fields)
        if not re.fullmatch(r"[ -~]*", key):
            raise Failure(f"{where}: the key holds a line break or another character that no key has. Copy it again.")
        most = int(number_from_environment("CODEHAMR_MAX_TOKENS", int, "8192")) or fields.get("max_tokens", 0)
        window, base = fields.get("context_size") or DEFAULT_WINDOW, base.removesuffix("/v1") + "/v1"
        return Profile(name, self.expand(fields["llm"]), base, key, window, most, fields.get("extra", {}))

    def require_trust(self, grant: Json, confirm: Ask) -> None:
        if grant in json_lines(resolved(self.places.home / "trusted")):
            return
        sent = " and ".join(["your prompts and code", *(f"${{{name}}}" for name in grant["variables"])])
        host = "" if grant["host"] in grant["url"] else f" ({grant['host']})"
        wish = f"This project's settings would send {sent} to {grant['url']}{host}."
        if hide(wish) != wish:
            raise Failure(f"{wish} A key hides part of that, so it cannot be confirmed. Look at config.yaml.")
        try:
            answer = confirm(f"{wish} Allow that from now on? [y]es, [n]o")
        except EOFError:
            answer = ""
        if answer.lower() not in ("y", "yes"):
            raise Failure(f"{wish}\nConfirm that once in an interactive session, or pass --yolo.")
        with contextlib.suppress(OSError):  # then the question comes again next time
            append_line(self.places.users("trusted"), json.dumps(grant))

    def save(self, path: Path, keys: list[str], value: Any) -> None:
        """Nothing is written unless the new text reads back as the old settings with this one change."""
        text = self.places.read(path)
        wanted = place = parse_config(text, path)
        for key in keys[:-1]:
            place = place.setdefault(key, {})
        place[keys[-1]] = value
        text = with_value(text, keys, value)
        if parse_config(text, path) != wanted:
            raise Failure(f"{path}: {'.'.join(keys)} cannot be changed by itself. Edit the file by hand.")
        target = self.places.users(path.name) if path == self.places.user_config else self.places.own(path.name)
        if pick(str, value, "key") and target.exists():
            target.chmod(0o600)
        write_whole(target, text.encode(), 0o600)


def session_instructions(places: Places, check: str, emit: Emit) -> str:
    system = {"darwin": "macOS", "win32": "Windows"}.get(sys.platform, sys.platform.capitalize())
    parts = [SYSTEM_PROMPT, f"Directory: {places.project} ({system}, {time.strftime('%Y-%m-%d')})"]
    if check:
        parts.append(f"{PINNED} `{check}`")
    for folder in dict.fromkeys((places.home, places.root, places.project)):
        try:
            if rules := places.read(folder / "AGENTS.md").lstrip("\ufeff").replace("\r\n", "\n").strip():
                parts.append(f"\n{folder / 'AGENTS.md'}:\n{rules}")
        except (Failure, OSError) as error:
            emit("notice", text=cause(error))
    return "\n".join(parts)


# ━━ 5 Network ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# The only code that opens a connection.

BROKEN = 599  # the status of a connection that failed after it was made
CA_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt /etc/ssl/ca-bundle.pem /etc/ssl/cert.pem"
)


class ServerError(Failure):
    """`status` is HTTP's; 0 means that no connection was made."""

    def __init__(self, status: int, body: str, wait: float | None = None) -> None:
        found = parse_json(body)
        error = pick(dict, found, "response", "error") or pick(dict, found, "error") or found
        error = {"message": "the response failed"} if pick(dict, error, "response") else error
        said = pick(str, error, "message") or pick(str, error, "error") or body
        super().__init__(brief(f"{said} {pick(str, error, 'metadata', 'raw')}", 400))
        self.status, self.wait = status, wait
        self.body = json.dumps([error, pick(str, found, "response", "error_type")]) if found else body


class Silence(ServerError):
    """The server sent nothing for too long."""


@functools.cache
def tls_context() -> ssl.SSLContext:
    """A frozen build looks for certificates where its build machine kept them, so it may need the usual places."""
    import ssl

    context = ssl.create_default_context()
    if not (os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR") or context.get_ca_certs()):
        for bundle in filter(os.path.isfile, CA_BUNDLES.split()):
            context.load_verify_locations(bundle)
    return context


def open_url(url: str, body: bytes | None, key: str, connected: Callable[[socket.socket], None]) -> Any:
    """Follows redirects itself, so that the key stays with the scheme, host and port it was meant for."""
    import http.client
    import urllib.request

    class Response(http.client.HTTPResponse):
        def __init__(self, sock: socket.socket, *more: Any, **options: Any) -> None:
            connected(sock)
            super().__init__(sock, *more, **options)

    class Transport(urllib.request.AbstractHTTPHandler):
        def http_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
            def connect(host: str, **options: Any) -> http.client.HTTPConnection:
                if request.type == "http":
                    connection = http.client.HTTPConnection(host, **options)
                else:
                    connection = http.client.HTTPSConnection(host, context=tls_context(), **options)
                connection.response_class = Response
                return connection

            return self.do_open(connect, request)

        https_open = http_open

    home = origin(url)
    for _ in range(6):
        opener = urllib.request.OpenerDirector()
        opener.add_handler(Transport())
        opener.add_handler(urllib.request.UnknownHandler())
        if not on_this_machine(url):
            opener.add_handler(urllib.request.ProxyHandler())
        headers = {"Content-Type": "application/json", "User-Agent": f"codehamr/{VERSION}"}
        if key and origin(url) == home:
            headers["Authorization"] = f"Bearer {key}"
        response = opener.open(urllib.request.Request(url, body, headers), timeout=30)
        if response.status < 300:
            return response
        with response:
            if response.status >= 400 or not (location := response.headers.get("Location")):
                wait = re.fullmatch(r"\d+(\.\d+)?", response.headers.get("Retry-After", ""))
                said = response.read(MIB).decode(errors="replace")
                said = re.sub(rf"\b{re.escape(key)}\b", HIDDEN, said) if key else said  # also one too short for `hide`
                raise ServerError(response.status, said, wait and float(wait[0]))
        url = urljoin(url, location)
    raise ServerError(310, "too many redirects")


def download(url: str, patience: Callable[[], float], body: Json | None = None, key: str = "") -> Iterator[bytes]:
    """Yields a response as it arrives. A thread does the waiting, so Ctrl+C works in every phase and hangs up."""
    import socket

    pieces: queue.SimpleQueue[bytes | Exception] = queue.SimpleQueue()
    sockets: list[socket.socket] = []
    abandoned = False
    data = None if body is None else json.dumps(body, ensure_ascii=False).encode(errors="replace")

    def connected(sock: socket.socket) -> None:
        sockets.append(sock)
        sock.settimeout(0 if abandoned else None)

    def pump() -> None:
        try:
            with open_url(url, data, key, connected) as response:
                while not abandoned and (piece := response.read1(1 << 16)):
                    pieces.put(piece)
            pieces.put(b"")
        except Exception as error:
            reason = cause(error.args[0] if error.args and isinstance(error.args[0], OSError) else error)
            pieces.put(error if isinstance(error, ServerError) else ServerError(BROKEN if sockets else 0, reason))

    thread = background(pump)
    try:
        heard = time.monotonic()
        while True:
            try:
                piece = pieces.get(timeout=0.1)  # Windows handles Ctrl+C only between waits
            except queue.Empty:
                if time.monotonic() - heard > patience():
                    raise Silence(0, f"{urlsplit(url).netloc} was silent for {patience():g} s") from None
                continue
            if isinstance(piece, Exception):
                raise piece
            if not piece:
                return
            yield piece
            heard = time.monotonic()
    finally:
        abandoned = True
        if sys.platform == "win32":  # let a finished response close its own socket
            thread.join(0.05)
        for sock in sockets:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(sock, socket.SHUT_RDWR)


def fetch(url: str, seconds: float, body: Json | None = None, key: str = "", most: int = MAX_EVENT_BYTES) -> bytes:
    data = bytearray()
    for piece in download(url, lambda: seconds, body, key):
        data += piece
        if len(data) > most:
            raise ServerError(BROKEN, f"it sent more than {most // MIB} MiB")
    return bytes(data)


# ━━ 6 Responses client ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# Talks to one model. A response is returned whole or not at all, so nothing half-sent can run.

OVERFLOW = r"""(?ix) exceed\w*.{0,30}(context|max_model_len) | context.length.{0,12}(exceeded|of\ only)
    | (longer|greater|larger)\ than\ .{0,20}context | maximum\ context\ length | prompt\ is\ too\ long | >=\ n_ctx"""
NAMED_WINDOW = r"(?:n_ctx\W+|context size \(|length is |length of only |max_model_len\W+|tokens > )(\d{3,9})"
ENDINGS = ("response.completed", "response.incomplete", "response.done")
DELTAS = {
    "response.output_text.delta": "text",
    "response.content_part.delta": "text",
    "response.refusal.delta": "text",
    "response.reasoning.delta": "reasoning",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.function_call_arguments.delta": "arguments",
}
RAISE_WINDOW = "Raise it on the server: OLLAMA_CONTEXT_LENGTH=32768 for Ollama, --ctx-size 32768 for llama-server."


class Overflow(Failure):
    """The request does not fit. Its arguments are a message and the size of the window, or 0 if none is known."""


def stream_events(pieces: Iterable[bytes]) -> Iterator[Json]:
    """The JSON objects on a stream's `data:` lines, wherever the pieces were cut."""
    pending, opening = bytearray(), b""
    for piece in itertools.chain(pieces, [b"\n"]):
        pending += piece
        opening += piece[: max(4096 - len(opening), 0)]
        if len(pending) > MAX_EVENT_BYTES:
            raise Failure(f"The server sent a stream event larger than {MAX_EVENT_BYTES // MIB} MiB.")
        if b"\n" in piece:
            whole, _, pending = pending.rpartition(b"\n")
            for line in whole.decode(errors="replace").split("\n"):
                if line.startswith("data:") and isinstance(event := parse_json(line[5:]), dict):
                    yield event
    if opening.lstrip().startswith((b"{", b"<")):  # a page, not a stream
        raise ServerError(pick(int, parse_json(opening), "error", "code") or 404, opening.decode(errors="replace"))


def status_of(event: Json) -> str:
    return pick(str, event, "response", "status")


def without_reasoning(items: list[Json]) -> list[Json]:
    return [item for item in items if item["type"] != "reasoning"]


def window_in(page: Any) -> int:
    """The smallest window that a server names anywhere in what it says about a model, or 0."""
    sizes = re.findall(r'"(?:n_ctx|max_model_len|context_length)": ([1-9]\d{0,9})', json.dumps(page))
    return min(map(int, sizes), default=0)


class Reply:
    """One response, put together from its events."""

    def __init__(self) -> None:
        self.deltas: list[str] = []
        self.items: list[Json] = []
        self.usage: Json = {}
        self.cut = False
        self.began = 0.0  # when the first event came

    def read(self, events: Iterable[Json], most_characters: int, emit: Emit) -> None:
        streamed = delivered = 0
        for event in events:
            kind = pick(str, event, "type")
            self.began = self.began or time.monotonic()
            if kind in DELTAS:
                emit(DELTAS[kind], text=(delta := pick(str, event, "delta")))
                streamed += len(delta)
                if DELTAS[kind] == "text":
                    self.deltas.append(delta)
            elif kind == "response.output_item.added" and (name := pick(str, event, "item", "name")):
                emit("phase", text="writing a command" if name == "bash" else f"writing a call to {name}")
            elif kind == "response.output_item.done":
                self.items.append(pick(dict, event, "item"))
                delivered += len(str(self.items[-1]))
            elif event.get("error") or kind.endswith(("error", ".failed")) or status_of(event) == "failed":
                code = pick(int, event, "error", "code") or pick(int, event, "response", "error", "code")
                raise ServerError(code or 500, json.dumps(event))
            elif kind in ENDINGS:
                self.finish(pick(dict, event, "response"), emit)
                self.cut = kind == "response.incomplete" or status_of(event) == "incomplete"
                return
            if streamed > most_characters or delivered > MAX_EVENT_BYTES:  # a server that ignores the cap
                self.cut, self.items = True, []
                return
        raise ServerError(BROKEN, "the stream ended before the response did")

    def finish(self, response: Json, emit: Emit) -> None:
        """The final list only fills in kinds of item that never came by themselves; merging could run a call twice."""
        streamed = [item.get("type") for item in self.items]
        final = [item for item in pick(list, response, "output") if pick(str, item, "type") not in ("", *streamed)]
        self.items, self.usage = self.items + final, pick(dict, response, "usage")
        if not any(self.deltas):
            parts = [part for item in self.of("message") for part in pick(list, item, "content") or [item]]
            self.deltas = [pick(str, part, "text") or pick(str, part, "content") for part in parts]
            emit("text", text="".join(self.deltas))

    def of(self, kind: str) -> list[Json]:
        return [item for item in self.items if item.get("type") == kind]

    def tokens(self, which: str) -> int:
        return pick(int, self.usage, f"{which}_tokens")

    def cost(self) -> float:
        upstream = pick(dict, self.usage, "cost_details").get("upstream_inference_cost")
        bills = (self.usage.get("cost"), upstream if self.usage.get("is_byok") is True else 0)
        return sum(bill for bill in bills if isinstance(bill, (int, float)) and 0 < bill < 1e9)


class Client:
    """One model on one server, and what has been learnt about it."""

    def __init__(self, profile: Profile) -> None:
        self.profile, self.window = profile, profile.window
        self.root = profile.url.removesuffix("/v1")
        self.identity = f"{profile.model} at {urlsplit(profile.url).netloc}"
        self.patience = number_from_environment("CODEHAMR_IDLE_TIMEOUT", parse_duration, "600, 90m or 1h30m") or 3600
        self.models: list[str] = []
        self.served = 0  # the window that the server itself reported
        self.is_ollama = self.surveyed = self.answered = self.lacks_model = self.is_down = False
        self.takes_reasoning = True

    def page(self, path: str, body: Json | None = None) -> Any:
        """A JSON page that this kind of server may not have."""
        try:
            return parse_json(fetch(self.root + path, self.patience if body else 10, body, self.profile.key))
        except Failure:
            return None

    def list_models(self) -> list[Json]:
        listed = pick(list, parse_json(fetch(f"{self.profile.url}/models", 10, key=self.profile.key)), "data")
        names = (pick(str, entry, "id") for entry in listed)
        self.models = [name for name in names if name and not VARIABLE.search(name)]  # it would read a variable
        self.lacks_model = not self.mine(listed)
        return listed

    def mine(self, listing: Any) -> list[Any]:
        """This model's entries in a list of models."""
        model, entries = self.profile.model.lower(), pick(list, listing, "models") or pick(list, listing)
        named = ((pick(str, entry, key).lower(), entry) for entry in entries for key in ("id", "name", "key"))
        return [entry for name, entry in named if name in (model, f"{model}:latest")]

    def survey(self, emit: Emit) -> None:
        """Learns the window that is really served. A local server may restart, so it is asked every turn."""
        if self.surveyed and not self.is_ollama and (self.profile.key or not self.served):
            return
        listed: list[Json] = []
        with contextlib.suppress(Failure):
            listed = [] if self.is_ollama else self.list_models()
        served = window_in(listed if len(listed) == 1 else self.mine(listed)) or self.ollama_window(emit)
        if not served and not self.is_ollama:  # LM Studio, or an older llama-server
            served = window_in(self.mine(self.page("/api/v1/models"))) or window_in(self.page("/props"))
        self.surveyed = bool(served or self.served) or self.answered
        self.adopt(served, emit)

    def adopt(self, served: int, emit: Emit) -> None:
        if served and served != self.served:
            self.served, self.window = served, min(served, self.profile.window)
            if served < min(16_384, self.profile.window):
                emit("notice", text=f"The server gives this model a window of only {served:,} tokens. {RAISE_WINDOW}")

    def ollama_window(self, emit: Emit) -> int:
        running = self.page("/api/ps")
        self.is_ollama |= "models" in pick(dict, running)
        if self.is_ollama and not self.mine(running):
            emit("phase", text="loading the model")
            self.load()
            running = self.page("/api/ps")
        return window_in(self.mine(running))

    def load(self) -> None:
        self.page("/api/generate", {"model": self.profile.model})

    @contextlib.contextmanager
    def kept_loaded(self) -> Iterator[None]:
        """Ollama unloads an idle model after some minutes, and its prompt cache goes with it."""
        done = threading.Event()

        def remind() -> None:
            while not done.wait(20):
                self.load()

        if self.is_ollama:
            background(remind)
        try:
            yield
        finally:
            done.set()

    def body(self, fields: Json, items: list[Json], most_tokens: int) -> Json:
        body = {"model": self.profile.model, "store": False, **fields}
        if "openrouter" in self.profile.name + self.profile.url:
            body["cache_control"] = {"type": "ephemeral"}
        else:
            body.pop("session_id", None)
        return {**body, "max_output_tokens": most_tokens, **self.profile.extra, "input": items, "stream": True}

    def touch(self, fields: Json, items: list[Json]) -> None:
        """The smallest request, dropped at its first output: it proves a key, or fills the server's prompt cache."""
        body = self.body(fields, [*items, message("user", "hi")], 16) | {"max_output_tokens": 16}
        pieces = download(f"{self.profile.url}/responses", lambda: self.patience, body, self.profile.key)
        Reply().read(stream_events(pieces), 0, lambda *_, **__: None)

    def probe(self) -> None:
        """Fails with advice if the profile cannot work. Only inference proves a key: model lists are often public."""
        self.is_down = False
        try:
            if self.profile.key:
                return self.touch({}, [])
            self.list_models()
        except ServerError as error:
            self.is_down = not error.status
            if self.profile.key or error.status in (0, 401, 403):
                raise Failure(self.advice(error)) from None
        if self.lacks_model:
            cure = "Pick one of its own with /model." if self.models else f"Try: ollama pull {self.profile.model}"
            raise Failure(f"The server at {self.root} has no {self.profile.model}. {cure}")

    def attempt(self, body: Json, emit: Emit) -> Reply:
        reply = Reply()

        def patience() -> float:
            return min(self.patience, 300) if reply.began else self.patience

        emit("phase", text="reading the prompt")
        try:
            pieces = download(f"{self.profile.url}/responses", patience, body, self.profile.key)
            reply.read(stream_events(pieces), pick(int, body, "max_output_tokens") * 32 or MAX_EVENT_BYTES, emit)
        except Silence as silence:
            if not reply.began:
                raise Failure(f"{silence}. If the model is only slow, raise CODEHAMR_IDLE_TIMEOUT.") from None
            reply.cut, reply.items = True, []  # Ollama is silent while it writes a call, so the call was too long
        finally:
            self.answered |= bool(reply.began)
        if self.is_ollama:  # it may have restarted with a smaller window, and would not say so
            self.adopt(window_in(self.mine(self.page("/api/ps"))), emit)
        reply.cut |= reply.tokens("output") >= (pick(int, body, "max_output_tokens") or MAX_REPLY_TOKENS)
        reply.cut |= 0 < self.served <= reply.tokens("input") + reply.tokens("output")
        if reply.cut and not self.is_ollama and (calls := reply.of("function_call")):  # Ollama drops a cut call itself
            calls[-1]["arguments"] = None  # the server may have closed the JSON where it was cut
        return reply

    def complete(self, fields: Json, items: list[Json], most_tokens: int, emit: Emit) -> Reply:
        pauses, began = list(RETRY_SECONDS), time.monotonic()
        plain, reasoning = without_reasoning(items), self.takes_reasoning
        while True:
            try:
                reply = self.attempt(self.body(fields, items if reasoning else plain, most_tokens), emit)
                self.takes_reasoning = reasoning
                return reply
            except ServerError as error:
                if error.status not in (401, 402, 429) and re.search(OVERFLOW, error.body):
                    named = re.search(NAMED_WINDOW, error.body)
                    raise Overflow(str(error), int(named[1]) if named else 0) from None
                passing = error.status in (408, 429) or error.status >= 500 or (self.answered and not error.status)
                if error.status in (400, 404, 422) and reasoning and len(plain) < len(items):
                    reasoning = False  # reasoning items have no portable shape
                elif error.status == 503 and "Loading model" in error.body and time.monotonic() - began < self.patience:
                    emit("phase", text="loading the model")
                    time.sleep(1)
                elif passing and pauses and "insufficient_quota" not in error.body:
                    pause = pauses.pop(0)
                    pause = pause if error.wait is None else min(error.wait, 120)
                    emit("retry", text=str(error), seconds=pause)
                    time.sleep(pause)
                else:
                    raise Failure(self.advice(error)) from None

    def advice(self, error: ServerError) -> str:
        profile, said = self.profile, str(error).rstrip(".")
        if "CERTIFICATE_VERIFY_FAILED" in said:
            return f"The certificate of {self.root} is not trusted ({said}).\nName your CA bundle in SSL_CERT_FILE."
        if not error.status:
            cure = "Check the profile's url and your network."
            if on_this_machine(profile.url):
                cure = "Start it (ollama serve) or set CODEHAMR_URL; in a container the host is host.docker.internal."
            return f"No model server answers at {self.root} ({said}).\n{cure}"
        if error.status in (401, 403):
            cure = f"Check the key of profile '{profile.name}' in config.yaml."
        elif error.status == 402 or "insufficient_quota" in error.body:
            cure = "The account is out of credit. Add some, or lower max_tokens."
        elif re.search(r"(?i)model.*(not found|not exist)|(invalid|unknown|not a valid|no such) model", said):
            cure = f"Fetch it (ollama pull {profile.model}) or choose another with --model or /model."
            cure += f" The server has {some(self.models, 5)}." if self.models else ""
        elif "does not support tools" in said or "No endpoints found" in said:
            cure = "Choose another model, one that can call tools."
        elif error.status in (404, 405, 501):
            cure = f"Check the url. A server with only /chat/completions must be updated for {profile.url}/responses."
        else:
            cure = "Look at the server's log, then try again."
        what = "The connection broke" if error.status == BROKEN else f"The server answered {error.status}"
        return f"{what}: {said}.\n{cure}"


# ━━ 7 Call repair ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# Pure. Turns whatever the model sent into calls that fit the schemas, or into a short error for it.

ALIASES = {
    "command": "cmd|script",
    "path": "file|file(path|name)",
    "content": "contents|text|filetext",
    "old_string": "old(str|string|text)?|search",
    "new_string": "new(str|string|text)?|replace(ment)?",
    "offset": "start(line)?",
}
MEANINGFUL_STRAYS = ("append", "mode", "cwd", "workdir")  # to ignore one is to do something else than was meant
LEAKED_CALL = r"(?<!`)(?:<\|?tool_call|<function[=_]|\[TOOL_(?:CALLS|REQUEST)\]|<｜tool▁)[^`]{0,80}?(?:bash|\w+_file)\b"
CALL_START = r"(?m)(?<!`)<(?:tool_call>|function=)|^[ \t]*(?:\[\s*)?\{(?=\s*\"(?:name|arguments)\")"
UNCLOSED_CALL = r"(?s)(<function=\w+>\s*<parameter=|<tool_call>\s*\{)(?!.*</(function|tool_call)>)"
XML_CALL = re.compile(r"(?s)<function=(\w+)>(.*?)</function>(?=(?:\s|</?tool_call>)*(?:\Z|<function=))")
SMALLER = "Send it again in smaller pieces: write a short file first, then extend it with edit_file."


class Call(NamedTuple):
    item: Json  # as it enters the history: always a JSON object under an id of its own
    arguments: Json
    error: str


def fit_arguments(name: str, given: Any) -> Json:
    if name not in PARAMETERS:
        raise Failure(f"There is no such tool. The tools are {', '.join(PARAMETERS)}.")
    for _ in range(3):  # encoded twice, or wrapped
        given = parse_json(given or "{}") if isinstance(given, str) else pick(dict, given).get("arguments", given)
    if not isinstance(given, dict):
        raise Failure(f"The arguments were cut off or are not a JSON object, so nothing was done. {SMALLER}")
    properties, required = PARAMETERS[name]["properties"], PARAMETERS[name]["required"]
    usage = Failure(f"{name} takes {', '.join(key if key in required else f'[{key}]' for key in properties)}.")
    arguments: Json = {}
    for key in properties:
        names = f"{key.replace('_', '')}|{ALIASES.get(key, key)}"
        values = [value for alias, value in given.items() if re.fullmatch(names, alias.lower().replace("_", ""))]
        values = [value for value in ([given[key]] if key in given else values) if value is not None]
        agreed = values[0] if values and all(value == values[0] for value in values) else None
        if key in required and type(agreed) in (str, int, float):
            arguments[key] = str(agreed)
        elif key not in required and (number := re.fullmatch(r"\s*(-?\d{1,15})(\.\d*)?s?\s*", str(agreed))):
            arguments[key] = int(number[1])
        elif key in required or any(values):
            raise usage
    if any(given.get(key) not in (None, False, "", ".", "w", "write", "overwrite") for key in MEANINGFUL_STRAYS):
        raise usage
    return arguments


def repair_call(item: Json, taken: set[str]) -> Call:
    name = re.sub(r"[^A-Za-z0-9_-]", "_", pick(str, item, "name").removeprefix("functions."))[:64] or "unnamed"
    call_id, raw = pick(str, item, "call_id"), item.get("arguments")
    if not call_id or call_id in taken:
        call_id = f"call_{os.urandom(8).hex()}"
    taken.add(call_id)
    try:
        arguments, error = fit_arguments(name, raw), ""
    except Failure as failure:
        arguments, error = {}, str(failure)
    text = json.dumps(arguments, ensure_ascii=False)
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        if json.loads(raw or "") == arguments and not re.search(r"\\ud[89a-f]", raw or "", re.I):
            text = raw or text  # the model's own spelling is what the server has cached
    return Call({"type": "function_call", "call_id": call_id, "name": name, "arguments": text}, arguments, error)


def printed_calls(text: str) -> list[Json]:
    """The calls that `text` consists of, in Qwen's XML or in JSON; none if it holds anything else."""
    calls: list[Json] = []
    at = 0
    while (wrapping := re.compile(r"(?:\s|</?tool_call>)*").match(text, at)) and (at := wrapping.end()) < len(text):
        if (xml := XML_CALL.match(text, at)) and "<function=" not in xml[2]:  # or it ran on into another call
            body = xml[2].rstrip().removesuffix("</parameter>")
            fields = (field.partition(">") for field in re.split(r"(?:^|</parameter>)\s*<parameter=", body)[1:])
            arguments = {key: value.removeprefix("\n").removesuffix("\n") for key, _, value in fields}
            stray_tag = any(
                value.rstrip().endswith(("\n</parameter>", f"\n</{key}>")) for key, value in arguments.items()
            )
            found, at = [{"name": xml[1], "arguments": None if stray_tag else arguments}], xml.end()
        else:
            try:
                found, at = json.JSONDecoder(strict=False).raw_decode(text, at)
            except (ValueError, RecursionError):
                return []
        for call in found if isinstance(found, list) else [found]:
            if pick(str, call, "name") not in PARAMETERS or not {"arguments", "parameters"} & set(call):
                return []
            calls.append({"name": call["name"], "arguments": call.get("arguments", call.get("parameters"))})
    return calls


def in_fence(text: str, at: int) -> bool:
    return bool(text.count("```", 0, at) % 2 or text.count("\n~~~", 0, at) % 2 != text.startswith("~~~"))


def split_printed_calls(text: str) -> tuple[str, list[Json], bool]:
    """A reply's words, the calls at its end, and whether it stops inside one. A call is only quoted if more words
    follow it, or if it stands in a fence, a block quote or an indented block."""
    unclosed = False
    for found in itertools.islice(re.finditer(CALL_START, text), 50):
        start = found.start()
        if in_fence(text, start) or re.match(r" *>| {4}|\t", text[text.rfind("\n", 0, start) + 1 : found.end()]):
            continue
        if calls := printed_calls(text[start:]):
            return text[:start].rstrip(), calls, False
        unclosed |= bool(re.match(UNCLOSED_CALL, text[start:]))
    return text, [], unclosed


def without_thoughts(text: str) -> str:
    """A server with no reasoning parser leaves them in the text. Some templates write the opening tag themselves."""
    thoughts, end, rest = text.partition("</think>")
    ends_a_line = end and (thoughts.endswith("\n") or rest.startswith("\n"))
    opened_before = ends_a_line and "<think>" not in thoughts and not in_fence(text, len(thoughts))
    return rest.lstrip() if opened_before or text.lstrip().startswith("<think>") else text


def without_repetition(text: str) -> str:
    """Cuts a reply that ran in circles where its last words first stood."""
    shape = re.sub(r"\d", "0", text)  # a numbered list can repeat itself too
    ending = shape[-60:]
    return text[: shape.find(ending) + len(ending)] if shape.count(ending) > 4 else text


# ━━ 8 File tools ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# Reads files and works out their new text; the agent writes it once approved. Tolerant in finding, exact in writing.

LOOKALIKES = str.maketrans("‘’“”–—‑\xa0", "''\"\"--- ")


def require_text(path: Path) -> None:
    if not stat.S_ISREG(path.stat().st_mode):
        raise Failure(f"{path.name} is a folder or a special file, not a text file.")
    with path.open("rb") as file:
        if b"\0" in file.read(8192):
            raise Failure(f"{path.name} is a binary or UTF-16 file of {path.stat().st_size:,} bytes. Use bash for it.")


def lines_from(path: Path, first: int, longest: int) -> Iterator[str]:
    """In constant memory, however long the file and its lines are."""
    with path.open("rb") as file:
        skip = first - 1
        while skip and (block := file.read(MIB // 4)):
            if (count := block.count(b"\n")) >= skip:
                file.seek(-len(block.split(b"\n", skip)[-1]), os.SEEK_CUR)
            skip -= min(count, skip)
        while line := file.readline(longest):
            text, rest, more = line.decode("utf-8-sig", "replace").rstrip("\r\n"), line, 0
            while rest and not rest.endswith(b"\n"):
                more += len((rest := file.readline(MIB)).rstrip(b"\r\n"))
            yield text + (f"[… {more:,} more bytes in this line]" if more else "")


def read_file(file: Path, room: int, offset: int = 1, limit: int = 0) -> str:
    """A page of at most `room` characters."""
    first, page = max(offset, 1), list[str]()
    if file.is_dir():
        names = sorted(entry.name + ("/" if os.path.isdir(entry) else "") for entry in os.scandir(file))
        lines = iter(names[first - 1 :])
    else:
        require_text(file)
        lines = (f"{number}\t{line}" for number, line in enumerate(lines_from(file, first, room // 2), first))
    for line in lines:
        room -= len(line) + 1
        if page and (room < 0 or len(page) == limit):
            page.append(f"[more: call read_file with offset={first + len(page)}]")
            break
        page.append(line)
    return "\n".join(page) or ("[empty]" if first == 1 else f"[it ends before line {first}]")


def current_text(path: Path) -> str | None:
    """Bytes that are not UTF-8 survive the round trip."""
    if not path.exists():
        return None
    require_text(path)
    if path.stat().st_size > MAX_EDIT_BYTES:
        raise Failure(f"{path.name} is over the limit of {MAX_EDIT_BYTES // MIB} MiB for edits. Use bash for it.")
    if not os.access(path, os.W_OK):
        raise Failure(f"{path.name} is read-only.")
    return path.read_bytes().decode(errors="surrogateescape")


def with_endings_of(model: str, text: str) -> str:
    return text.replace("\r\n", "\n").replace("\n", "\r\n") if model.count("\r\n") * 2 > model.count("\n") else text


def only_place(text: str, piece: str) -> int:
    """Where `piece` is in `text`, or -1. Two places are an error."""
    first = text.find(piece)
    if first >= 0 and (second := text.find(piece, first + 1)) >= 0:
        lines = " and ".join(str(text.count("\n", 0, at) + 1) for at in (first, second))
        raise Failure(f"old_string matches more than once (lines {lines}). Include more of the lines around it.")
    return first


def indent_of(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]


def depth_of(line: str) -> int:
    return len(indent_of(line).expandtabs(4))


def reindenter(quoted: list[str], actual: list[str]) -> Callable[[str], str]:
    """Learns from the matched lines how the model's indentation maps to the file's."""
    known = {indent_of(said): indent_of(real) for said, real in zip(quoted, actual) if said.strip()}
    widths = sorted((depth_of(said), depth_of(real)) for said, real in known.items())
    (low, real_low), (high, real_high) = widths[0], widths[-1]
    scale = (real_high - real_low) / (high - low) if high > low and real_high > real_low else 1

    def reindent(line: str) -> str:
        indent = indent_of(line)
        width = max(round(real_low + (depth_of(line) - low) * scale), 0)
        tabs = "\t" in ("".join(known.values()) or indent)
        guess = "\t" * (width // 4) + " " * (width % 4) if tabs else " " * width
        return known.get(indent, guess) + line[len(indent) :] if line.strip() else line

    return reindent


def straightened(text: str, quoted: str, actual: str) -> str:
    """Lookalike punctuation that the model put into its quote is a slip in its new text too."""
    slips = {odd: plain for odd, plain in LOOKALIKES.items() if chr(odd) in quoted and chr(odd) not in actual}
    return text.translate(slips)


def replace_lines(text: str, old: str, new: str) -> str | None:
    """Matches whole lines, blind to indentation, trailing space and lookalike punctuation."""

    def bare(lines: str) -> str:
        return "\n" + "\n".join(map(str.strip, lines.translate(LOOKALIKES).split("\n"))) + "\n"

    if old.endswith("\n"):
        old, new = old[:-1], new.removesuffix("\n")
    haystack = bare(text)
    if not old.strip() or (at := only_place(haystack, bare(old))) < 0:
        return None
    lines, quoted, wanted = text.split("\n"), old.split("\n"), new.split("\n") if new else []
    first = haystack.count("\n", 0, at)
    actual, result = lines[first : first + len(quoted)], list[str]()
    later = [(said, real) for said, real in zip(quoted[1:], actual[1:]) if said.strip()]
    if not indent_of(old) and all(depth_of(said) == depth_of(real) for said, real in later):
        for side in filter(None, (quoted, wanted)):  # the quote only began after the first line's indentation
            side[0] = indent_of(actual[0]) + side[0]
    ending = "\r" if lines[min(first, len(lines) - 2)].endswith("\r") else ""
    last_ending = "\r" if actual[-1].endswith("\r") else ""
    actual[-1] = actual[-1].removesuffix("\r") + ending
    reindent = reindenter(quoted, actual)
    straight = straightened("\n".join(wanted), old, "".join(actual)).split("\n")
    for change, start, end, new_start, new_end in difflib.SequenceMatcher(None, quoted, wanted).get_opcodes():
        fresh = [reindent(line) + ending for line in straight[new_start:new_end]]
        result += actual[start:end] if change == "equal" else fresh
    if result:
        result[-1] = result[-1].removesuffix("\r") + last_ending
    return "\n".join(lines[:first] + result + lines[first + len(quoted) :])


def replace_piece(text: str, old: str, new: str, table: dict[int, int] | None = None) -> str | None:
    old = with_endings_of(text, old)
    at = only_place(text.translate(table), old.translate(table)) if table else only_place(text, old)
    if at < 0:
        return None
    lead, quoted, end = text[text.rfind("\n", 0, at) + 1 : at], old.replace("\r\n", "\n"), at + len(old)
    too_shallow = lead.isspace() and old[0] in " \t" and "\n" not in old.strip()  # no later line shows the real depth
    if too_shallow and (shifted := replace_lines(text, quoted, new)):
        return shifted
    (first, *later), begins = quoted.split("\n"), new.partition("\n")[0]
    if lead.isspace() and begins in later and begins != first:  # the first line goes, and its indentation with it
        at -= len(lead)
    return text[:at] + with_endings_of(text, straightened(new, old, text[at:end])) + text[end:]


def nearest_lines(text: str, old: str) -> str:
    lines, quoted = text.split("\n"), old.split("\n")
    probe = max(quoted, key=lambda line: len(line.strip()))
    words = sorted(set(re.findall(r"\w+", probe)), key=len)[-8:]
    shared = [0] * len(lines)
    for word in words:
        shared = [count + (word in line) for count, line in zip(shared, lines)]
    likely = sorted(range(len(lines)), key=shared.__getitem__, reverse=True)[:100]
    best = max(likely, key=lambda n: difflib.SequenceMatcher(None, probe.strip()[:200], lines[n].strip()[:200]).ratio())
    first = max(best - min(quoted.index(probe), 10) - 1, 0)
    shown = enumerate(lines[first : first + min(len(quoted), 20) + 2], first + 1)
    return "\n".join(f"{number}\t{line.rstrip()[:200]}" for number, line in shown)


def replace_numbered(text: str, old: str, new: str) -> str | None:
    """Line numbers were copied along from a listing. Only whole lines match, since the digits may be content."""
    if not (mark := re.match(r" *\d+(\t|→|[:|] ?)", old)):
        return None
    number = rf"(?m)^ *\d+{re.escape(mark[1])}"
    if not all(re.match(number, row) for row in old.splitlines()):
        number += r"|^ *\d+$"  # an empty line's number has lost its tab
    return replace_lines(text, re.sub(number, "", old), re.sub(number, "", new))


def edited(text: str, old: str, new: str) -> str:
    if not old and text:
        raise Failure("old_string is empty. Quote the text to replace, or use write_file.")
    old, new = (part.replace("\r\n", "\n").removeprefix("\ufeff") for part in (old, new))
    for replace in (replace_piece, replace_lines, functools.partial(replace_piece, table=LOOKALIKES), replace_numbered):
        if (result := replace(text, old, new)) == text:
            raise Failure("That edit would change nothing.")
        if result is not None:
            return result
    raise Failure(f"old_string is not in the file. The nearest lines are:\n{nearest_lines(text, old)}")


def refuse_stand_ins(text: str, before: str = "") -> None:
    """A model that copies a mark of the program's would write it over the text that it stands for."""
    for mark in set(re.findall(STAND_IN, text)):
        if text.count(mark) > before.count(mark):
            raise Failure(f"{mark} stands for text that you cannot see. Use edit_file on the lines around it.")


def planned_text(before: str | None, arguments: Json) -> str:
    """What a write or an edit makes of a file. Its byte order mark and line endings stay."""
    mark, text = ("\ufeff", before[1:]) if before and before[0] == "\ufeff" else ("", before or "")
    if "content" in arguments:
        after = with_endings_of(text, arguments["content"].removeprefix(mark))
    elif before is None and arguments["old_string"]:
        raise Failure("There is no such file. Check the path, or create it with write_file.")
    else:
        after = edited(text, arguments["old_string"], arguments["new_string"])
    refuse_stand_ins(after, text)
    if after.count("\ufffd") > text.count("\ufffd") and re.search("[\udc80-\udcff]", text):
        raise Failure("\ufffd stands for bytes that are not UTF-8. Use edit_file on the text around them.")
    return mark + after


def numbered_diff(before: str, after: str) -> list[str]:
    """Rows of sign, line number and text. Only the part that differs is compared, and bluntly if it is huge."""

    def alike(one: list[str], other: list[str]) -> int:
        return sum(itertools.takewhile(bool, map(str.__eq__, one, other)))

    old, new = (text.removesuffix("\n").split("\n") if text else [] for text in (before, after))
    if old and new and before.endswith("\n") != after.endswith("\n"):
        (new if before.endswith("\n") else old)[-1] += " [no line break at the end]"
    start = max(alike(old, new) - 2, 0)
    same_end = max(alike(old[start:][::-1], new[start:][::-1]) - 2, 0)
    old, new = old[start : len(old) - same_end], new[start : len(new) - same_end]
    blunt = [[("replace", 0, len(old), 0, len(new))]]
    small = len(old) * len(new) < 10_000_000
    rows = []
    for group in difflib.SequenceMatcher(None, old, new).get_grouped_opcodes(2) if small else blunt:
        for change, first, last, new_first, new_last in group:
            if change != "equal":
                rows += [f"-{start + n + 1:>4} {old[n]}".removesuffix("\r") for n in range(first, last)]
            sign = " " if change == "equal" else "+"
            rows += [f"{sign}{start + n + 1:>4} {new[n]}".removesuffix("\r") for n in range(new_first, new_last)]
    return rows


# ━━ 9 Project files ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# Notices which project files changed, and who was acting at the time. It changes none of them.

CACHES = """.git .codehamr .cache .venv venv .tox .nox __pycache__ .pytest_cache .mypy_cache .ruff_cache .hypothesis
node_modules .next .gradle target .DS_Store .coverage *.pyc *.egg-info *.swp *.codehamr-tmp""".split()
CACHE_NAME = re.compile("|".join(re.escape(name).replace(r"\*", ".*") for name in CACHES))
TEST_PATH = r"""(?x) (^|/)([Tt]ests?/|__tests__/|specs?/|test[_-]|conftest\.|tests?\.\w+$)
    | [._-](tests?|spec)\.[^/]*$ | [a-z]Tests?\.\w+$"""
EMPTY_FILE = 0  # its digest
DIGESTS_PER_SCAN = 2000  # so many files are compared by content, the rest by size and time


def git(folder: Path, *arguments: str) -> Callable[[], list[str] | None]:
    """Starts git, and returns the means to wait for the names it prints: None if it is missing or says no. A
    repository's own settings cannot make it run anything."""
    try:
        process = spawn(["git", "-c", "core.fsmonitor=", *arguments], folder)
    except OSError:
        return lambda: None

    def names() -> list[str] | None:
        output = process.communicate()[0]
        return None if process.returncode else os.fsdecode(output).split("\0")[:-1]

    return names


def is_ignored(folder: Path, name: str) -> bool:
    return git(folder, "check-ignore", "-q", "--", name)() is not None


def in_cache(name: str) -> bool:
    return any(map(CACHE_NAME.fullmatch, name.split("/")))


def walk(folder: Path) -> Iterator[str]:
    """The files under a folder that git does not know. In a home folder, the hidden ones belong to applications."""
    pending, at_home = [""], folder == resolved(Path(os.path.expanduser("~")))
    while pending:
        prefix, entries = pending.pop(), []
        with contextlib.suppress(OSError):
            entries = [entry for entry in os.scandir(folder / prefix) if not CACHE_NAME.fullmatch(entry.name)]
        if prefix and any(entry.name in ("CACHEDIR.TAG", "pyvenv.cfg") for entry in entries):
            continue
        for entry in entries:
            if not entry.is_dir(follow_symlinks=False):
                yield prefix + entry.name
            elif prefix or not at_home or not re.fullmatch(r"\..*|Library|AppData", entry.name):
                pending.append(f"{prefix}{entry.name}/")


def files_under(folder: Path) -> Iterator[str]:
    if not os.path.exists(folder / ".git"):
        yield from walk(folder)
        return
    excludes = [f"--exclude={name}" for name in CACHES]
    untracked = git(folder, "ls-files", "-oz", "--exclude-standard", *excludes)  # slow, so it runs meanwhile
    tracked = git(folder, "ls-files", "-cz")()
    yield from walk(folder) if tracked is None else tracked
    yield from untracked() or []


def stamps_of(folder: Path, names: Iterable[str]) -> dict[str, int]:
    """For each file, a number that any write changes."""
    stamps, base, handle = {}, os.path.join(folder, ""), None
    with contextlib.ExitStack() as cleanup:
        with contextlib.suppress(OSError):  # short paths are quicker, but Windows opens no folders
            base, handle = "", os.open(folder, os.O_RDONLY)
            cleanup.callback(os.close, handle)
        for name in names:
            try:
                info = os.lstat(base + name, dir_fd=handle)
            except OSError:
                continue
            if not stat.S_ISDIR(info.st_mode):
                stamps[name] = hash((info.st_ctime_ns, info.st_mtime_ns, info.st_size, info.st_ino))
            elif os.path.exists(folder / name / ".git"):  # a submodule
                inner = stamps_of(folder / name, files_under(folder / name))
                stamps |= {f"{name.rstrip('/')}/{file}": stamp for file, stamp in inner.items()}
    return stamps


class Watcher:
    """Each scan charges what changed since the last one to an actor: "user", "tool" or "check"."""

    def __init__(self, places: Places, emit: Emit) -> None:
        self.places, self.emit = places, emit
        self.stamps: dict[str, int] = {}
        self.digests: dict[str, int] = {}
        self.young: set[str] = set()  # so new that another write could leave the stamp as it is
        self.byproducts: set[str] = set()  # files that a check created
        self.has_scanned = False
        self.begin_turn()

    def begin_turn(self) -> None:
        self.original: dict[str, int | None] = {}  # the digest of each file before the turn's tools first changed it
        self.journal: list[str] = []  # every change, by anyone; its length serves as a clock
        self.generated: dict[str, int | None] = {}  # as `original`, for byproducts
        self.idle = True  # a turn that scans nothing asks git nothing and saves nothing

    def wake(self) -> None:
        if self.idle:
            self.idle = False
            self.forget_tracked()

    def forget_tracked(self) -> None:
        """A byproduct that was added to git has become a project file."""
        if self.byproducts:
            self.byproducts -= set(git(self.root, "ls-files", "-cz")() or ())

    def save_byproducts(self) -> None:
        """With their stamps, so that a later process takes over only those that nobody has touched since."""
        if self.idle:
            return
        if stamps := {name: self.stamps[name] for name in self.byproducts if name in self.stamps}:
            with contextlib.suppress(OSError):
                write_whole(self.places.own("byproducts"), json.dumps(stamps).encode(), 0o600)

    @functools.cached_property
    def root(self) -> Path:
        root, project = self.places.root, self.places.project
        if (root / ".git").exists() and git(root, "ls-files", "-z", "--", ".git")() is None:
            cure = f"If another user owns it, run: git config --global --add safe.directory {root}"
            self.emit("notice", text=f"git is missing or refuses this repository, so .gitignore is not read. {cure}")
        return project if root != project and is_ignored(project, ".") else root

    def name_of(self, file: Path) -> str | None:
        """None unless this is a project file, or would be one."""
        if not file.is_relative_to(self.root):
            return None
        name = file.relative_to(self.root).as_posix()
        if name in self.stamps:
            return name
        untracked_cache = in_cache(name) and not git(self.root, "ls-files", "-z", "--", name)()
        return None if untracked_cache or is_ignored(self.root, name) else name

    def digest(self, name: str, stamp: int) -> int:
        with contextlib.suppress(OSError):
            info = os.lstat(path := os.path.join(self.root, name))
            if stat.S_ISREG(info.st_mode) and info.st_size <= MIB:
                if info.st_mtime > time.time() - 2:
                    self.young.add(name)
                with open(path, "rb") as file:
                    return hash((file.read(), info.st_mode)) if info.st_size else EMPTY_FILE
        return stamp

    def scan(self, actor: str) -> None:
        self.wake()
        new = stamps_of(self.root, files_under(self.root))
        if not self.has_scanned:  # in a large project, most files are only ever known by their stamps
            rest = dict(itertools.islice(new.items(), DIGESTS_PER_SCAN, None))
            self.stamps, self.digests, self.has_scanned = rest | self.stamps, rest | self.digests, True
            saved = pick(dict, next(json_lines(self.places.own_folder / "byproducts"), None))
            self.byproducts |= {name for name, stamp in saved.items() if name in new and new[name] == stamp}
            self.forget_tracked()
        old, young, self.young = self.stamps, self.young, set()
        suspects = [name for name, stamp in new.items() if old.get(name) != stamp]
        for count, name in enumerate(suspects):
            self.settle(actor, name, self.digest(name, new[name]) if count < DIGESTS_PER_SCAN else new[name])
        for name in (young & new.keys()).difference(suspects):
            self.settle(actor, name, self.digest(name, new[name]))
        if suspects or len(old) > len(new):
            for name in old.keys() - new.keys():
                self.settle(actor, name, None)
        self.stamps = new

    def scan_file(self, actor: str, name: str | None) -> None:
        if name:
            self.wake()
            self.stamps.pop(name, None)
            self.stamps.update(stamps_of(self.root, [name]))
            self.settle(actor, name, self.digest(name, self.stamps[name]) if name in self.stamps else None)

    def settle(self, actor: str, name: str, digest: int | None) -> None:
        before = self.digests.get(name)
        if digest == before:
            return
        if digest is None:
            del self.digests[name]
        else:
            self.digests[name] = digest
        is_new = self.original.get(name, before) is None  # it did not exist before the turn
        just_made = before is None or (is_new and before == EMPTY_FILE)  # as `(check) > log` leaves it
        if just_made and (actor == "check" or (actor == "tool" and in_cache(name))):  # `git add` can bring a cache in
            if is_new:  # one that was deleted first stays a project file, but does not make its check stale
                self.byproducts.add(name)
                self.generated.setdefault(name, self.original.pop(name, None))
        elif name not in self.byproducts or (actor == "tool" and digest not in (None, EMPTY_FILE)):
            self.byproducts.discard(name)
            self.journal.append(name)
            if actor != "user":
                self.original.setdefault(name, before)
        elif actor != "user":
            self.generated.setdefault(name, before)

    def changed(self, since: dict[str, int | None] | None = None) -> list[str]:
        digests = self.original if since is None else since
        return sorted(name for name, digest in digests.items() if self.digests.get(name) != digest)

    def shown(self, names: Iterable[str]) -> list[str]:
        return [os.path.relpath(self.root / name, self.places.project).replace(os.sep, "/") for name in names]


# ━━ 10 Kinds of command ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# Pure. A command is a "look" (it writes nothing), a "change" (it may, and proves nothing) or a "check" (anything else).

LOOKS = r"""(?x) echo|printf|cat|ls|tree|head|tail|less|more|[ef]?grep|rg|ag|wc|pwd|cd|pushd|popd|true|false|:|test
    |\[\[?|stat|file|du|df|which|whereis|type|hash|whoami|id|uname|hostname|date|printenv|export|unset|set|shopt|local
    |declare|read|readonly|alias|umask|ulimit|exit|return|break|continue|shift|let|sleep|wait|jobs|disown|p?kill|killall
    |ps|pgrep|lsof|ss|netstat|free|nproc|seq|yes|expr|bc|cut|tr|uniq|nl|tac|rev|paste|column|fold|od|xxd|hexdump|strings
    |base64|diff|cmp|comm|jq|basename|dirname|realpath|readlink|(md5|sha\d*|ck)sum|man|clear|for|case|select|eval|bat"""
CHANGES = r"""(?x) cp|mv|rm|rmdir|mkdir|mktemp|touch|ln|ch(mod|own|grp)|tee|dd|truncate|patch|ed|ex|vim?|nano|install
    |rsync|tar|wget|(un|g|gun)?zip|dos2unix|unix2dos|rename|trap|source|\.|apt(-get)?|dpkg|dnf|yum|apk|pacman|brew|gh
    |pipx?[\d.]*|nvm|pyenv|rustup|virtualenv|venv|ensurepip|deactivate|mapfile"""
WRITES_IF = {
    "sed": r"\s(-\w*i|--in-place)|[\s/']w ",
    "awk": r"inplace|system",
    "sort": r"\s(-\w*o|--output)",
    "find": r"\s-(delete|exec|ok|fprint)",
    "git": r"^git (?!(--no-pager )?(status|diff|log|show|grep|blame|ls-files|rev-parse)\b)",
}
HOUSEKEEPING = r"""(?x) (npm|pnpm|yarn|bun|uv|poetry|pipenv|cargo|go|gem|bundle|composer|conda|\w*mamba|dotnet)
    (\ -\S+)*\ (i|ci|(un)?install|add|remove|update|upgrade|sync|lock|init|new|create|get|fetch|restore|mod|pip|venv|env
        |activate|list|ls|show|info|view|tree|version|help|clean|config)(\ |$)
    | yarn$ | (npm|yarn|pnpm)\ run$ | make(\ (clean|install|help))+$ | make\ -n\b | (perl|ruby)\ -[alw0]*[pni]\S*\ \S
    | (black|isort|gofmt|rustfmt|prettier|clang-format|autopep8|(ruff|cargo|go)\ (format|fmt))\b(?!.*\ --check)"""
ONLY_ASKS = r"""(?x) \ --(version|help|collect-only|co|fixtures|setup-plan|dry-run|list|listTests|no-run)(\ |$)
    | ^(?!.*test)\S+\ -([vVh]|version)$"""
WRAPPERS = r"""(?x) ^( [A-Za-z_]\w*\+?=\S*(\ |$) | ( env|time|timeout|nice|nohup|setsid|sudo|command|builtin|exec|stdbuf
    |npx|xargs|(uv|poetry|pipenv)\ run|(\S*/)?python[\d.]*\ (-[A-Za-z]\ )*?-m ) (\ (-\S*|\d\S*|KILL|{}))* (\ |$) )*"""
SYSTEM_FOLDER = r"/(usr|bin|sbin|opt)/|.*(env\w*|/\.\w+)/bin/"  # elsewhere, a program named `test` is the project's own
SHELL = r"(ba|da|z|k)?sh"
SCRIPT_OPTIONS = {  # how each program is given a script on its command line
    SHELL: r"-\w*c\w*",
    r"python[\d.]*": r"-[A-Za-z]?c",
    "node|bun|deno": r"-p?e|-p|-*eval|--print",
    "perl|ruby": r"-[A-Za-z]?[eE]",
    "php": "-r",
}
IDLE_MODULES = r"""(?x) (node_)?(sys|os|io|time|datetime|re|json|math|random|string|textwrap|pprint|glob|shutil|pathlib
    |platform|collections|itertools|functools|typing|fs|path|strict|warnings)"""
TOKEN = r"""(?P<redirect>\d{0,3}[<>]&[\d-]+)|(?P<file>(?:\d{0,3}|&)[<>]{1,3}[|-]? *)?"""
TOKEN += r"""(?P<word>(?:[^\s'"\\;&|()<>]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+)|(?P<operator>&&|[;&|()\n])"""
NAMES_A_TEST = r"(?i)(?<!la)(?<!con)test|(?<!in)(?<!re)spec(?![it])|check(?!out|sum|point)|\b(jest|mocha|tox|nox)\b"
NAMES_A_TEST += r"|\bnpm t\b"
NAMES_DATA = r"\S+://\S+|\S+\.(txt|csv|json|log|db)\b"
ONLY_COMPILES = r"""(?x) py_compile | compileall | \ -c\ .import\ [\w., ]+.$
    | ^(cargo\ check | node\ (--check|-c) | (ba)?sh\ -n | g?cc | g\+\+ | clang\S* | javac | tsc)(\ |$)"""
HERE_DOCUMENT = r"(?s)(?<!<)<<-? *['\"]?(\w+)[^\n]*\n(.*?)(?:\n\s*\1\s*)?$"
REDIRECTS_TO_FILE = r">(?!\s*(?:&[\d-]|/dev/null))"
SUBSTITUTION = r"[$<>]\(|`"


def simple_commands(line: str) -> tuple[list[list[str]], bool]:
    """The words of each command in a line, less redirections, and whether one exit status speaks for them all."""
    line, commands, plain = line.replace("\\\n", " ").strip().rstrip(";"), [list[str]()], True
    for token in re.finditer(TOKEN, line):
        if token["operator"]:
            plain &= token["operator"] in ("&&", "(", ")")
            commands.append([])
        elif token["word"] and not token["file"]:
            commands[-1].append(token["word"])
    return [words for words in commands if words], plain and not re.search(SUBSTITUTION + r"|(^|[\s(])! ", line)


def unquoted(word: str) -> str:
    parts = r"""(?s)'([^']*)'|"((?:[^"\\]|\\.)*)"|\\(.)"""
    return re.sub(parts, lambda part: part[1] or part[3] or re.sub(r'\\(["\\])', r"\1", part[2] or ""), word)


def bare_code(code: str) -> str:
    """An inline script without its comments, and with each string reduced to one word."""
    literal = r"""(?s)'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)"|#[^\n]*"""
    return re.sub(literal, lambda found: re.sub(r"\W", "_", found[1] or found[2] or ""), code)


def modules_in(code: str) -> list[str]:
    code = re.sub(r"(\bfrom +[\w.]+) +import\b", r"\1;", bare_code(code))
    lists = re.findall(r"\b(?:from|import|require\w*|include|use|__import__)[ (]+([\w.]+(?: *, *[\w.]+)*)", code)
    return re.findall(r"(?<![\w.])\w+", " ".join(lists))


def script_kind(code: str) -> str:
    """An inline script is a check if it loads, parses or starts something, beyond printing, reading and writing."""
    runs = re.search(r"\b(exec\w*|eval|compile|system|popen|loads?|parse|fetch) ?\(", bare_code(code))
    loads = not all(re.fullmatch(IDLE_MODULES, module) for module in modules_in(code))
    writes = re.search(r"""write_text|writeFile|open\(([^()]|\([^()]*\))*['"][wax]b?['"]""", code)
    edits = writes and not re.search(r"assert|tempfile|/tmp/", code)
    only_asks = re.fullmatch(r"import \w+; ?print\(\w+\.__version__\)", code)
    return "check" if (runs or loads) and not (edits or only_asks) else "change"


def line_kind(line: str, depth: int = 0) -> str:
    """For a line that the tracer cannot see into. It is "opaque" if a check in it could fail unseen."""
    commands, plain = simple_commands(line)
    keywords = r"^((if|then|else|elif|fi|while|until|do|done|esac|[{}!])( |$))*"
    kinds = {command_kind(re.sub(keywords, "", " ".join(words)), depth=depth + 1) for words in commands}
    if "opaque" in kinds or "check" in kinds:
        return "check" if plain and "opaque" not in kinds else "opaque"
    return "change"


def program_words(text: str) -> list[str]:
    """A simple command's words, less its substitutions and whatever only wraps the program: env, timeout, npx."""
    for _ in range(4):  # substitutions report for themselves
        text = re.sub(r"[$<>]\([^()]*\)|\$\(\([^()]*\)\)|`[^`]*`", "_", text)
    commands = [] if text.startswith("((") else simple_commands(text)[0]
    words = [unquoted(word) for word in commands[0]] if commands else []
    joined = re.sub(r"^/(usr|bin|sbin|opt)/(\S*/)?", "", " ".join(re.sub(r"\s", "_", word) for word in words))
    count = 0 if joined.startswith("command -") else len(re.sub(WRAPPERS, "", joined).split())
    return words[-count:] if count else [":"]


def inline_script(text: str, words: list[str], piped: str = "") -> tuple[str, str | None]:
    """The shell or interpreter in a command, whatever launches it, with the script that it is given in place of a file.
    `piped` is the line that feeds the command through a pipe, if one does."""
    document = re.search(HERE_DOCUMENT, text)
    candidates = words[: 1 if re.search(NAMES_A_TEST, words[0]) else 50]  # a test runner's arguments are only paths
    for (at, word), (programs, option) in itertools.product(enumerate(candidates), SCRIPT_OPTIONS.items()):
        if not re.fullmatch(programs, word.rpartition("/")[2]):
            continue
        other_option = re.compile(rf"(?!(?:{option})$|-m|--test)(-\S+|pipefail|ignore)")
        rest = list(itertools.dropwhile(other_option.fullmatch, words[at + 1 :]))
        if rest and re.fullmatch(option, rest[0]):
            return programs, "".join(rest[1:2])
        if rest[:1] in ([], ["-"]) and document:
            return programs, document[2]
        reads_file = re.search(r"^xargs | < ", text) or re.search(r"\bcat [^<]", piped)
        if rest[:1] in ([], ["-"]) and not at and not reads_file:
            return programs, "" if programs == SHELL else unquoted(piped)
    return "", None


def command_kind(text: str, piped: str = "", depth: int = 0) -> str:
    words = program_words(text)
    program = words[0].rpartition("/")[2]
    line = " ".join([program, *words[1:]])
    known = words[0] == program or re.match(SYSTEM_FOLDER, words[0])
    if program == "find" and (run := re.search(r" -exec (.*) \{\} \+$", line)):  # with +, find fails if it does
        return command_kind(f"{run[1]} file")
    if known and (re.fullmatch(LOOKS, program) or (program in WRITES_IF and not re.search(WRITES_IF[program], line))):
        return "change" if re.search(REDIRECTS_TO_FILE, text) or len(text) > 2000 else "look"  # a long one may be cut
    if (known and (re.fullmatch(CHANGES, program) or program in WRITES_IF)) or re.match(HOUSEKEEPING, line):
        return "look" if re.fullmatch(r"(source|\.) \S*/activate", line) else "change"
    interpreter, script = inline_script(text, words, piped)
    if script is not None and depth < 5:
        return line_kind(script, depth) if interpreter == SHELL else script_kind(script)
    launched = (not known or " -m " in text) and "--version" not in words
    own_code = launched or re.search(r"\.(py|js|ts|rb|sh) ", line)  # the project's program runs even for --help
    return "change" if re.search(ONLY_ASKS, line) and (names_a_test(text) or not own_code) else "check"


def names_a_test(text: str) -> bool:
    """Of an inline script, only the project's modules that it loads count."""
    interpreter, script = inline_script(text, program_words(text))
    if script and interpreter != SHELL:
        text = " ".join(set(modules_in(script)) - {"pytest", "unittest"})
    words = (word for word in text.split() if not re.match(NAMES_DATA, word))
    return bool(re.search(NAMES_A_TEST, " ".join(words)))


# ━━ 11 Tracing ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# Records each simple command of a line from bash's own reports: its kind, how it ended, what had changed before it.

PIPE = r"(?<![|>])\|(?!\|)"
BACKGROUND_PIPE = PIPE + r"[^;\n]*[^&>|]&(?![&>])"
SETS_NO_STATUS = r"(?:for|case|select|eval) "
ESCAPE_SEQUENCE = r"\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]P^_][^\x07\x1b\n]*(?:\x07|\x1b\\)?|[ -/]*[0-~])"
POLL = r"curl [^$]*"  # a loop may repeat it until a server is up; with a variable, each try is another request
INESSENTIAL = r"^(timeout \S+|time) |(?<=^python)3| (-[qvx]+|--tb=\w+)(?= |$)"  # spellings of one command
GROUP_START, GROUP_END = r"[;&|\n] *([{(]|(if|for|while|until|case) )", r"([})]|done|fi|esac) *"
REDIRECTED_GROUP = rf"(?s){GROUP_START}.{{0,4000}}?{GROUP_END}{REDIRECTS_TO_FILE}"
SHOWS_A_FILE = r"(cat|tail|head|grep|sed) "
SAVES_OUTPUT = rf"{REDIRECTS_TO_FILE}|\btee "  # then a file that is shown may be the check's own output
MAX_REPORTS, MAX_SCANS = 20_000, 16  # for one call; a long loop must not crawl

# Before each simple command, and when a shell or subshell ends, bash reports on descriptor 198 and waits for a byte on
# 199. A subshell's name is its parent's plus where it was forked. Once nobody answers, it stops reporting.
# The empty ERR trap keeps a subshell from replacing itself with its last command, whose status would be lost.
TRACER = r"""
__shell=top __depth=0 __count=0;
__report() {
    [[ ${__off-} ]] && return 0;
    case $1 in ''|main|environment|"$0") ;; *) return 0;; esac;
    local IFS=' ' text=${3:0:8000} job answer;
    if [[ $- = *u* ]]; then set +u; job=$!; set -u; else job=$!; fi;
    if (( BASH_SUBSHELL > __depth )); then
        __shell=$__shell/$__count.$((BASH_SUBSHELL - __depth)).${BASHPID-$RANDOM} __depth=$BASH_SUBSHELL __count=0;
        trap "$__ending" EXIT;
    fi;
    __count=$((__count + 1)) text=${text//$'\n'/$'\2'};
    printf '%s\1%s\1%s\1%s\1%s\1%s\1%s\0' "$__shell" "${__end-}" "$2" "$job" "${*:4:$#-4}" "${PWD-}" "$text" >&198 &&
        read -r -n 1 -u 199 answer && [[ $answer = y && ! ${__end-} ]] || __off=1;
};
__call='{ __report "${BASH_SOURCE-}" "${FUNCNAME-}" "$BASH_COMMAND" "${PIPESTATUS[@]-0}" "$_"; }';
__ending=$__call' 2>"${__end:=/dev/null}"';
trap "$__ending" EXIT; trap '#' ERR; set -ET; trap "$__call 2>/dev/null" DEBUG"""


class Command:
    """One simple command, as reported just before it ran; `statuses` are still those of the pipeline before it."""

    def __init__(self, text: str, folder: str = "", statuses: str = "0", job: str = "", function: str = "") -> None:
        self.text, self.job, self.function = text, job, function
        self.name = text if "\n" in text else re.sub(r" (\d*|&)(>>?|>&) ?[^\s'\"]+(?=$| \d*>)", "", text)
        self.key = (folder, re.sub(INESSENTIAL, "", self.name))  # what makes two runs the same command
        self.statuses = [int(status) for status in re.findall(r"\d+", statuses)] or [0]
        self.kind = "look"
        self.status: int | None = None  # None while nobody has seen it end
        self.piped = self.detached = self.is_test = False
        self.clock = self.offset = 0  # the length of the watcher's journal, and of the output, when it started


class Output:
    """The head and tail of any amount of output."""

    def __init__(self, room: int) -> None:
        self.room, self.head, self.tail, self.size = room, b"", b"", 0

    def add(self, data: bytes) -> None:
        wanted, kept = self.room // 3 - len(self.head), self.room - self.room // 3
        self.head += data[:wanted]
        self.tail = (self.tail + data[max(wanted, len(data) - kept) :])[-kept:]
        self.size += len(data)

    def text(self, end: int = sys.maxsize) -> str:
        """What is kept of the first so many bytes."""
        left_out = self.size - len(self.head) - len(self.tail)
        gap = f"\n[… {left_out:,} bytes left out …]\n".encode() if left_out else b""
        kept = self.head[:end] + gap + self.tail[: max(end - len(self.head) - left_out, 0)]
        text = re.sub(ESCAPE_SEQUENCE, "", kept.decode(errors="replace"))
        if "\r" in text:  # a progress bar keeps its last state
            text = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
        return hide(re.sub(r"[\x00-\x08\x0b-\x1f\x7f]", "", text))


class Trace:
    """Takes the tracer's reports. The shell waits meanwhile, so a scan of the files falls exactly between commands."""

    def __init__(self, line: str, watcher: Watcher, output: Output) -> None:
        self.line, self.watcher, self.output = line, watcher, output
        self.commands: list[Command] = []
        self.shells: dict[str, list[Command]] = {}  # the same, by the shell or subshell that ran them
        self.forks: dict[str, list[str]] = {}  # the subshells of each
        self.endings: dict[str, Command] = {}
        self.actor, self.scans = "user", 0  # who has been acting since the last scan, and how many there were
        self.whole = True  # whether every status can be placed
        self.after_pipes = re.findall(rf"{PIPE}&?\s*([^\s;&|)]+)", line)  # programs that stand behind a pipe
        self.filters: list[str] = []  # those of them that may still follow in the last check's pipeline
        self.files_from = sys.maxsize  # the offset at which a file was first shown after the last check
        self.group_writes = False  # whether a group after the last check writes to a file
        if re.search(REDIRECTS_TO_FILE, line):  # `{ ...; } > file` writes before anything is reported
            self.hand_over("tool")

    def hand_over(self, actor: str) -> None:
        """Charges what has changed so far to the actor until now. Past the limit, doubt counts against the check."""
        if self.scans < MAX_SCANS and (actor, self.actor) != ("tool", "tool"):
            self.watcher.scan(self.actor)
            self.scans, self.actor = self.scans + 1, actor
        elif actor == "tool":
            self.actor = actor

    def begin(self, command: Command, shell: str = "top", kind: str = "") -> None:
        earlier, program = self.shells.setdefault(shell, []), command.text.partition(" ")[0]
        command.piped, filtering = program in self.after_pipes, program in self.filters
        command.kind = kind or command_kind(command.text, self.line if command.piped else "")
        self.filters = self.filters[self.filters.index(program) + 1 :] if filtering else []
        if command.kind in ("check", "opaque"):
            named = self.line if re.search(r" \"?\$\{?[a-z]", command.text) else command.name  # a loop's variable
            command.is_test = names_a_test(named.replace(str(self.watcher.places.project), ""))
            self.filters, self.files_from = self.after_pipes, sys.maxsize
            self.group_writes = bool(re.search(REDIRECTED_GROUP, self.line.rpartition(command.name[:20])[2]))
            if not (earlier and earlier[-1].text == command.text):
                self.hand_over("check")
        elif (command.kind == "change" or self.group_writes) and not filtering:  # `tee` saves the check's report
            self.hand_over("tool")
        elif not command.piped and re.match(SHOWS_A_FILE, command.text) and not re.search(SAVES_OUTPUT, self.line):
            self.files_from = min(self.files_from, self.output.size)
        command.clock, command.offset = len(self.watcher.journal), self.output.size
        earlier.append(command)
        self.commands.append(command)
        if len(earlier) == 1:
            self.forks.setdefault(shell.rpartition("/")[0], []).append(shell)

    def take(self, report: bytes) -> bytes:
        fields = report.decode(errors="replace").split("\1", 6)
        if len(fields) < 7 or not re.fullmatch(r"top(/\d+\.\d+\.\d+)*", fields[0]) or len(self.commands) > MAX_REPORTS:
            self.whole = False
            self.hand_over("tool")
            return b"n"
        shell, ended, function, job, statuses, folder, text = fields
        if ended:
            self.endings[shell] = Command("", folder, statuses, job)
        else:
            self.begin(Command(text.replace("\2", "\n"), folder, statuses, job, function), shell)
        return b"y"

    def sort_out(self, shell: str) -> tuple[list[tuple[float, Command, str]], list[tuple[str, Command | None]]]:
        """What has one status in a shell's pipelines, in order: its place, the command, and the subshell that began
        with it, if one did. Apart from these, each $(...) with the command that it is written in."""
        own = self.shells.get(shell, [])
        elements = [(float(place), command, "") for place, command in enumerate(own, 1)]
        substitutions: list[tuple[str, Command | None]] = []
        for child in self.forks.get(shell, []):
            place, depth, _ = map(int, child.rpartition("/")[2].split("."))
            first, host = self.shells[child][0], own[place - 1] if 0 < place <= len(own) else None
            if host and host.statuses == first.statuses and substitutes(host.text, first.text):
                substitutions.append((child, host))
            elif depth > 1 or re.search(SUBSTITUTION, self.line):  # its place among the statuses is unknown
                substitutions.append((child, None))
                self.whole &= not any(any(report.statuses) for report in (*self.commands, *self.endings.values()))
            else:
                elements.append((place + 0.5, first, child))
        return sorted(elements, key=lambda element: element[0]), substitutions

    def resolve(self, shell: str, exit_status: int | None, detached: bool = False) -> None:
        """Gives each command its status, walking backwards: a report holds those of the pipeline that ended before it.
        A new $! between two reports means that the earlier command went to the background."""
        elements, substitutions = self.sort_out(shell)
        after, doubt = self.endings.get(shell), detached
        unreported: list[None] = []  # a shell that was killed says nothing of its last pipeline
        if exit_status != 0 or not re.search(r"\btrap [^-]", self.line):  # the command's own EXIT trap does report
            piped = (self.after_pipes if child else command.piped for _, command, child in reversed(elements))
            unreported = [None for _ in itertools.takewhile(bool, piped)]
        while elements:
            _, last, child = elements[-1]
            statuses: list[int | None] = [*after.statuses] if after else [*unreported, exit_status]
            launched = bool(after and after.job != last.job and not re.search(r"[<>]\(", last.text))
            if launched or (not child and re.match(SETS_NO_STATUS, last.text)):
                statuses = [None]  # it set no status, so what was reported belongs to something earlier
            doubt |= launched and bool(re.search(BACKGROUND_PIPE, self.line))  # where that pipeline began is unknown
            for status in statuses[::-1][: len(elements)]:
                _, after, child = elements.pop()
                if child:
                    worst = None if status is None else max(filter(None, statuses), default=0)
                    self.resolve(child, worst, launched or doubt)
                else:
                    after.status, after.detached = status, launched or detached or (doubt and not status)
        for child, host in substitutions:
            assigns = host and re.fullmatch(r"""\w+="?(\$\([^()]*\)|`[^`]*`)"?""", host.text)
            self.resolve(child, host.status if host and assigns else None, detached or bool(host and host.detached))

    def checks(self, exit_status: int) -> list[Command]:
        """The checks that ran in the foreground. A function or eval reports only the last status of a pipeline."""
        self.resolve("top", exit_status)
        functions = {command.function for command in self.commands} - {""}
        hidden = functions or any(re.match(r"eval (?!\"?\$\()", command.text) for command in self.commands)
        blind = not self.whole or (hidden and re.search(PIPE, self.line))
        found = [command for command in self.commands if command.kind in ("check", "opaque") and not command.detached]
        found = [check for check in found if check.text.partition(" ")[0] not in functions]
        if re.search(r"\b(until|while|for) ", self.line):  # waiting for a server fails until it works
            last_tries = set({check.key: check for check in found}.values())
            found = [check for check in found if check in last_tries or not re.fullmatch(POLL, check.text)]
        for check in found:
            if check.status == 0 and (blind or check.kind == "opaque"):
                check.status = None
        return found


def substitutes(outer: str, inner: str) -> bool:
    """Whether a subshell that began with `inner` is a $(...), `...` or <(...) written in `outer`."""
    start = re.split(r"[$<>(]|\d>", "".join(inner.split()))[0]
    return any(start in part.partition(")")[0] for part in re.split(SUBSTITUTION, "".join(outer.split()))[1:])


# ━━ 12 Shell ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# Runs an approved command line in a session of its own. It waits for the shell, never for the end of the output.

BY_THE_USER = "interrupted by the user"


class Run(NamedTuple):
    trace: Trace
    output: str
    status: int
    stopped: str  # why the program ended it, if it did
    checks: list[Command]


def readable(descriptors: list[int], seconds: float) -> list[int]:
    if sys.platform != "win32":
        return select.select(descriptors, [], [], seconds)[0]
    import _winapi
    import msvcrt

    with contextlib.suppress(OSError):  # at the end of the pipe, a read returns at once
        if not descriptors or not _winapi.PeekNamedPipe(msvcrt.get_osfhandle(descriptors[0]), 0)[0]:
            time.sleep(seconds)
            return []
    return descriptors


def kill_tree(process: subprocess.Popen[bytes], folder: Path) -> None:
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            spawn(["taskkill", "/F", "/T", "/PID", str(process.pid)], folder).communicate()
        else:
            os.killpg(process.pid, signal.SIGTERM)  # a moment to remove lock files
            time.sleep(0.02)
            listed = filter(str.isdigit, os.listdir("/proc")) if os.path.isdir("/proc/self") else range(2, 100_000)
            for pid in map(int, listed):  # the whole session, since `timeout` and others leave the group
                with contextlib.suppress(OSError):
                    if os.getsid(pid) == process.pid:
                        os.kill(pid, signal.SIGKILL)
    process.kill()


def drain(pipe: IO[bytes], output: Output) -> None:
    """Takes what the pipe still holds. A background job may print on, and must neither block nor find it closed."""

    def discard() -> None:
        with pipe:
            while pipe.read(1 << 16):
                pass

    for _ in range(16):
        if not readable([pipe.fileno()], 0):
            break
        if not (data := pipe.read(1 << 16)):
            return pipe.close()
        output.add(data)
    background(discard)


def follow(process: subprocess.Popen[bytes], trace: Trace, pipes: list[int], seconds: float, emit: Emit) -> str:
    """Takes output and reports until the shell itself ends, and returns "", or until the time is up."""
    output, reports, answers = pipes
    watched, pending = [output, reports] if sys.platform != "win32" else [output], b""
    deadline, pause = (shown := time.monotonic()) + seconds, 0.0
    while process.poll() is None:
        ready = readable(watched, pause)
        pause = 0.0001 if ready else min(pause * 2 + 0.0001, 0.05)  # a shell mostly ends right after a sign of life
        if output in ready:
            trace.output.add(data := os.read(output, 1 << 16))
            watched = watched if data else watched[1:]
        if reports in ready:
            *whole, pending = (pending + os.read(reports, 1 << 16)).split(b"\0")
            os.write(answers, b"".join(map(trace.take, whole)))
        if (now := time.monotonic()) > deadline:
            return f"timed out after {seconds} s; raise timeout, or start a server in the background with &"
        if now > shown + 0.1:
            shown = now
            emit("output", text=trace.output.text())
    return ""


def run_shell(line: str, seconds: float, room: int, watcher: Watcher, emit: Emit) -> Run:
    import subprocess

    bash, folder = shutil.which("bash"), watcher.places.project
    if not bash and not os.path.exists("/bin/sh"):
        raise Failure("There is no shell here, so commands cannot run. On Windows, start codehamr inside WSL2.")
    trace, stopped = Trace(line, watcher, Output(room)), ""
    descriptors = reports, reporting, listening, answers = (*os.pipe(), *os.pipe())
    try:
        shared = descriptors[:3] if bash and sys.platform != "win32" else ()
        if shared:  # the shell holds both ends of the first pipe, so that it never breaks
            moves = f"exec 197<&{reports} 198>&{reporting} 199<&{listening} {reports}<&- {reporting}>&- {listening}<&-"
            prelude = f"{moves}; {' '.join(TRACER.split())}; "
        else:
            prelude = ""
            trace.begin(Command(line), kind=line_kind(line))
        arguments = [bash or "/bin/sh", "-c", prelude + line, "bash" if bash else "sh"]
        process = spawn(arguments, folder, stderr=subprocess.STDOUT, pass_fds=shared, bufsize=0)
        assert process.stdout
        try:
            stopped = follow(process, trace, [process.stdout.fileno(), reports, answers], seconds, emit)
        except KeyboardInterrupt:
            stopped = BY_THE_USER
        finally:
            if stopped or process.returncode is None:
                kill_tree(process, folder)
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
    status = process.wait() if process.wait() >= 0 else 128 - process.returncode
    drain(process.stdout, trace.output)
    if trace.actor != "user":
        watcher.scan(trace.actor)
    output = trace.output.text().replace(prelude, "")  # a syntax error quotes its whole line
    return Run(trace, output, status, stopped, trace.checks(status))


# ━━ 13 Permission ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# Every command, write and outside read passes `require`. An approval covers what was shown and is never stored.

EDITS = ("edit", "")  # the grant for edits inside the project; a command's is ("run", its text)


class Denied(Failure):
    """The message tells the model so, and what to do instead."""


class Gate:
    def __init__(self, yolo: bool, readonly: bool, ask: Ask, emit: Emit) -> None:
        self.everything, self.readonly, self.ask, self.emit = yolo, readonly, ask, emit
        self.grants: set[tuple[str, str]] = set()
        self.unasked = False  # whether this turn had a question and nobody to put it to

    def asks(self, grant: tuple[str, str] | None) -> bool:
        return not (self.everything or grant in self.grants)

    def require(self, wish: str, grant: tuple[str, str] | None = None) -> None:
        if self.readonly:
            raise Denied("Denied: this session may only read files in the project. Go on with read_file alone.")
        if not self.asks(grant):
            return
        always = "" if not grant else ", [a]lways allow edits" if grant == EDITS else ", [a]lways this command"
        try:
            while True:
                answer = self.ask(f"{wish}? [y]es{always}, [e]verything, [n]o [reason]")
                if refusal := re.fullmatch(r"(?is)no?\b[\s,:.-]*(.*)", answer):
                    raise Denied(f"The user said no. {refusal[1] or 'Do not try it again; find another way or stop.'}")
                if answer.lower() in ("y", "yes", "e", "everything") or (grant and answer.lower() in ("a", "always")):
                    break
        except EOFError:
            if not self.unasked:
                self.emit("notice", text="Denied, because there is nobody to ask. --yolo approves everything.")
            self.unasked = True
            raise Denied("Denied: there is nobody to approve this. Do what you can without it.") from None
        self.everything = answer[0] in "eE"
        if grant and answer[0] in "aA":
            self.grants.add(grant)


def edit_grant(file: Path, project: Path) -> tuple[str, str] | None:
    inside = file.is_relative_to(project) and file.relative_to(project).as_posix().lower().split("/")
    return EDITS if inside and not {".git", ".codehamr"} & set(inside) else None


# ━━ 14 Receipts ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# Judges a final reply against the turn's own record of commands, statuses and files. The reply only points into it.

NOT_FOUND = r"""(?mx) :\ (?:No\ module\ named\ | can't\ open\ file\ '(?:.*/)?) ([\w.-]+) (?:$|')  # python names it
    | Ran\ 0\ tests.*\s+(?:OK|NO) | Start\ directory\ is\ not  # unittest
    | no\ tests\ ran | (?:^|=\ )\d+\ deselected\ in  # pytest
    | Missing\ script: | no\ test\ specified | ENOENT.*package\.json  # npm
    | requireStack:\ \[\] | ^.\ tests\ 0$ | ^Could\ not\ find\ '  # node
    | could\ not\ find\ `Cargo | No\ rule\ to\ make\ target\ .(?:test|check)"""
OWN_OUTPUT = "If that is only a report that the check writes, add it to .gitignore."
CUT_OFF = 141  # the status of a command that wrote to a closed pipe
LABEL = r"""(?imx) (?: ^(?:[^\w\n]|_)* | (?<=[.!:\u2010-\u2bff\ufe0f])\ +[*_`]* | \ \( )  # a line's or sentence's start
    {} (?:\ \(\w+\))? [*_`]*[ \t]* : (?:[*_]+(?=\s)|\*\*)?"""
HEADING = r"(?im)^(?:#+ +|\*\*)(Receipt|Unverified)\**[ \t]*$"
NOTHING = r"(?im)[\s*_`(]*(none|n/a|(none|not) (applicable|needed|required))[*_`.) ]*"
FENCE = r"(?s)(```|~~~)(?:[\w-]*\n)?(.*?)(?:\1|$)"


def labelled(label: str, reply: str) -> list[str]:
    """What follows each use of a label. In a fence, which may hold code, its capital letter is required."""
    reply = re.sub(HEADING, r"\1:", reply)
    uses = list(re.finditer(LABEL.format(label), reply))[-1000:]  # a reply that runs in circles stays cheap
    ends = [use.end() for use in uses if label in use[0] or not in_fence(reply, use.start())]
    return [reply[end:] for end in ends[-20:]]


def readings(offer: str, commands: set[str]) -> Iterator[list[str]]:
    """The ways to read what follows `Receipt:`, each as lines that must all be in the output."""

    def is_command(row: str) -> bool:
        return row.startswith(("$ ", "- Command")) or row.strip("`: ") in commands

    line, _, rest = offer.strip().partition("\n")
    if fenced := re.match(FENCE, offer.strip()) or re.match(FENCE, rest.strip()):
        rows = [row.strip() for row in fenced[2].split("\n")]
        yield [row for row in rows if row not in ("", "...", "…") and not is_command(row)]
    if rest and is_command(line):  # its output is under it
        line = rest.strip().partition("\n")[0]
    line = line.strip()
    bare = re.sub(r"^- (Output: )?", "", line).strip("*_`'\"“”‘’<> \t")
    spans = re.findall(r"`([^`]+)`|\"([^\"]+)\"|“([^”]+)”|\*\*(.+?)\*\*", line)
    no_remark = re.sub(r" (\(.*\)|\[exit.*\]|[—✅✓].*)\.?$", "", line[:1000]).rpartition(" → ")[2]
    for piece in (line, bare, bare.rstrip(".)*_`'\"”’"), *map("".join, spans[::-1]), no_remark):
        yield [piece.strip()]


def quoted_line(reading: list[str], output: str) -> str:
    """The line of `output` that holds the end of a quote. A piece under 8 characters must be a whole line."""
    lines, found = [line.strip() for line in output.split("\n")], ""
    for piece in reading:
        whole = len("".join(reading)) < 8
        found = next((line for line in lines[::-1] if piece == line or (not whole and piece in line)), "")
        if not found:
            return ""
    return found


def evidence(line: str, run: Run) -> str:
    """The quoted line; or the status line, if those are the model's own words or come from an old file."""
    prose = "\n".join(command.text for command in run.trace.commands if command.kind in ("look", "change"))
    words, own_words = (set(re.findall(r"[^\W\d]+", text)) for text in (line, prose))
    foreign = (words and words <= own_words) or line not in run.trace.output.text(run.trace.files_from)
    return run.output.rpartition("\n")[2] if foreign else line


def fault_of(run: Run) -> str:
    """Why no check in this call counts, whatever the files do."""
    if run.stopped:
        return run.stopped
    for check in run.checks:
        if check.status is None:
            return f"the result of `{brief(check.name, 60)}` is hidden; run it as a command of its own"
        if check.status == CUT_OFF:
            return f"`{brief(check.name, 60)}` was cut off by a closed pipe; use tail, not head"
        if check.status:
            return f"`{brief(check.name, 60)}` failed with status {check.status}"
    return f"it ended with status {run.status}" if run.status else ""


def really_ran(run: Run) -> list[Command]:
    """A runner that is missing or finds no tests is neither red nor green. A message that does not say whose it is
    excuses checks only if there is one for each that failed."""
    missing = re.findall(NOT_FOUND, run.output) if len(run.output) < 2000 else []
    ran = [check for check in run.checks if check.status not in (126, 127)]
    ran = [check for check in ran if set(missing).isdisjoint(re.findall(r"[\w.-]+", check.text))]
    passed, unnamed = [check for check in ran if not check.status], missing.count("")
    return [] if unnamed >= len(ran) else passed if unnamed >= len(ran) - len(passed) else ran


class Outcome(NamedTuple):
    """How a final reply ends the turn. With `advice`, the model may try again instead."""

    status: str
    reason: str = ""
    advice: str = ""
    checks: tuple[Command, ...] = ()
    receipt: str = ""


def rejection(reason: str, advice: str) -> Outcome:
    return Outcome("unverified", reason, f"{advice} If no check can pass, reply with a line `Unverified: <reason>`.")


class Ledger:
    """One turn's record."""

    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self.runs: list[Run] = []  # each with its output as the model saw it
        self.history: list[Command] = []  # the checks that really ran, in order
        self.seen: set[int] = set()  # calls with their results, and the state of the files and the context then
        self.tried_writing = self.was_denied = False
        watcher.begin_turn()

    def record(self, run: Run) -> Run:
        fault = fault_of(run) if run.stopped or not run.status else ""
        remark = f"{':' if run.status else ', but'} {fault}" if fault else ""
        self.history += really_ran(run)
        self.runs.append(run._replace(output=f"{run.output.rstrip()}\n[exit status {run.status}{remark}]".lstrip("\n")))
        return self.runs[-1]

    def still_red(self) -> list[Command]:
        latest = {check.key: check for check in self.history}
        return [check for check in latest.values() if check.status != 0]

    def stale(self, check: Command) -> list[str]:
        return self.watcher.shown(dict.fromkeys(self.watcher.journal[check.clock :]))

    def objection(self, run: Run) -> Outcome | None:
        """The rule that keeps a call from being a receipt."""
        if not run.checks:
            return rejection("the quote is not from a check", "Printing or looking proves nothing: run the code.")
        if fault := fault_of(run):
            return rejection(f"the quoted call did not pass: {fault}", "Fix the cause and run the check again.")
        if changed := self.stale(run.checks[-1]):
            advice = f"Run it again, as your last action. {OWN_OUTPUT}"
            return rejection(f"{some(changed, 4)} changed after the check began", advice)
        tests = [check for check in self.history if check.is_test]
        tests = [test for test in tests if test.status != 0 or not re.search(ONLY_COMPILES, test.name)]
        for red in self.still_red():
            if red in tests[-1:] or red.key in (check.key for check in run.checks):
                return rejection(f"the last run of `{brief(red.name, 60)}` did not pass", "Make it pass and quote it.")
        return None

    def judge(self, offers: list[str]) -> Outcome:
        if not offers:
            what = "files changed" if self.watcher.changed() else "a write or edit changed nothing"
            advice = "Finish the work, run a real check, and end with `Receipt: <a line of its output>`."
            return rejection(f"{what}, and there is no receipt", advice)
        if any(run.checks for run in self.runs):
            self.watcher.scan("user")
        commands = {check.name for check in self.history} | {run.trace.line for run in self.runs}
        every_reading = [reading for offer in offers[::-1] for reading in readings(offer, commands)]
        objections = []
        for run, reading in itertools.product(self.runs[::-1], every_reading):
            if not (line := quoted_line(reading, run.output)):
                continue
            fresh = tuple(check for check in run.checks if not self.stale(check))
            if not (objection := self.objection(run)):
                if run.output.count(reading[-1]) > run.trace.output.text(fresh[0].offset).count(reading[-1]):
                    return Outcome("verified", checks=fresh, receipt=evidence(line, run))
                objection = rejection("the quote was printed before the check", "Quote the check.")
            objections.append(objection)
        unknown = rejection("the quote is in no command output of this turn", "Run a check and copy a line exactly.")
        return objections[0] if objections else unknown

    def unchanged(self) -> Outcome:
        generated = some(self.watcher.shown(self.watcher.changed(self.watcher.generated)))
        return Outcome("unchanged", f"apart from the generated {generated}" if generated else "")

    def judge_pinned(self, run: Run) -> Outcome:
        """The user wrote this command, so its own exit status may speak for what the tracer cannot see."""
        fault = fault_of(run._replace(checks=[check for check in run.checks if check.status]))
        if not fault and run.checks and (changed := self.stale(run.checks[-1])):
            return rejection(f"the pinned check did not pass: it changed {some(changed, 4)} while it ran", OWN_OUTPUT)
        if fault:
            return rejection(f"the pinned check did not pass: {fault}", f"\n{run.output}\nFix that, then reply again.")
        return Outcome("verified", checks=tuple(run.checks), receipt=run.output.split("\n")[-2:][0].strip())

    def went_green(self, check: Command) -> bool:
        """Whether the same command failed earlier, and no test has changed since."""
        earlier = itertools.takewhile(lambda other: other is not check, self.history)
        reds = [other for other in earlier if other.key == check.key and other.status not in (0, None, CUT_OFF)]
        between = self.watcher.journal[reds[-1].clock : check.clock] if reds else []
        return bool(reds) and not any(re.search(TEST_PATH, name) for name in between)

    def facts(self, outcome: Outcome) -> Json:
        changed = self.watcher.changed()
        altered = [name for name in changed if self.watcher.original[name] is not None and re.search(TEST_PATH, name)]
        return {
            "check": " && ".join(dict.fromkeys(check.name for check in outcome.checks)),
            "receipt": outcome.receipt,
            "red_green": any(map(self.went_green, outcome.checks)),
            "changed": self.watcher.shown(changed),
            "tests_changed": self.watcher.shown(altered),
            "still_red": [check.name for check in self.still_red() if check.is_test],
        }


def verdict(status: str, reason: str = "", **facts: Any) -> Json:
    blank = {"check": "", "receipt": "", "red_green": False, "changed": [], "tests_changed": [], "still_red": []}
    return {"status": status, "reason": reason, **blank, "input_tokens": 0, "output_tokens": 0, "cost": 0, **facts}


# ━━ 15 Sessions ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# The conversation as steps, in memory and on disk. Whatever was saved loads again, and every call gets a result.

SESSION_FORMAT = 1
ITEM_TEXTS = {"message": ("role", "content"), "function_call": ("call_id", "name", "arguments"), "reasoning": ()}
ITEM_TEXTS["function_call_output"] = ("call_id", "output")
BYTE_KINDS = re.sub(rb"\d", b"0", re.sub(rb"[A-Z]", b"A", re.sub(rb"[a-z]", b"a", bytes(range(256)))))
INTERRUPTED = "[interrupted: this call may have run in part, or not at all]"


def texts(items: list[Json]) -> list[Any]:
    """What a chat template shows of the items."""
    return [item[key] for item in items for key in ("content", "summary", "arguments", "output") if key in item]


def weigh(value: Any) -> float:
    """Tokens, guessed on the high side. Lower-case words are cheap; a digit is often a token of its own, and so is each
    broken-off run of letters in a hash."""
    kinds = json.dumps(value, ensure_ascii=False).encode(errors="replace").translate(BYTE_KINDS)
    cheap, digits = kinds.count(b"a") + kinds.count(b" "), kinds.count(b"0")
    return cheap / 4.5 + digits + (len(kinds) - cheap - digits) / 2 + kinds.count(b"a0") + kinds.count(b"aA")


class Step:
    """A prompt, or a reply with its results. `author` is "user", or the model and server that replied."""

    def __init__(self, author: str, items: list[Json]) -> None:
        self.author, self.items = author, list[Json]()
        self.unanswered: list[str] = []  # the ids of calls that have no result yet
        for item in items:
            self.add(item)

    @functools.cached_property
    def weight(self) -> float:
        return weigh(texts(self.items)) + 8 * len(self.items)  # the template wraps each item

    def add(self, item: Json) -> None:
        if not all(isinstance(item[key], str) for key in ITEM_TEXTS[item["type"]]):
            raise TypeError("a damaged item")
        if item["type"] == "function_call":
            self.unanswered.append(item["call_id"])
        elif item["type"] == "function_call_output":
            self.unanswered.remove(item["call_id"])
        self.items.append(item)
        self.__dict__.pop("weight", None)

    def is_answer(self) -> bool:
        return any(item.get("role") == "assistant" for item in self.items[-1:])

    def stubbed(self, longest: int) -> Step:
        """Long texts give way to their ends, where the results are. Doing it twice changes nothing more."""

        def stub(text: Any) -> Any:
            if not isinstance(text, str) or len(text) <= longest + 40:
                return text
            return f"{text[: longest // 3]} [… dropped to save room …] {text[-longest * 2 // 3 :]}"

        items = [dict(item) for item in without_reasoning(self.items)]
        for item in items:
            if "arguments" in item:
                arguments = {key: stub(value) for key, value in pick(dict, parse_json(item["arguments"])).items()}
                item["arguments"] = json.dumps(arguments, ensure_ascii=False)
            item.update({key: stub(item[key]) for key in ("output", "content") if key in item})
        return self if self.author == "user" else Step(self.author, items)


def weight_of(steps: list[Step]) -> float:
    return sum(step.weight for step in steps)


def latest_prompt(steps: list[Step]) -> Step:
    return next(step for step in reversed(steps) if step.author == "user")


def result_item(call_id: str, output: str) -> Json:
    return {"type": "function_call_output", "call_id": call_id, "output": output}


class Session:
    """The conversation and its file. Each process writes a file of its own, even when it resumes another's."""

    def __init__(self, places: Places, instructions: str, emit: Emit) -> None:
        self.places, self.instructions, self.emit = places, instructions, emit
        self.name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"
        self.id = self.name  # kept on resuming, since OpenRouter finds its cache by it
        self.steps: list[Step] = []
        self.call_ids: set[str] = set()
        self.totals: Json = {"input_tokens": 0, "output_tokens": 0, "cost": 0}
        self.scale = 1.0  # the server's tokens for each one that `weigh` guesses
        self.path: Path | None = None
        self.saving = True

    def snapshot(self, steps: list[Step]) -> Json:
        return {"type": "steps", "steps": [{"author": step.author, "items": step.items} for step in steps]}

    def apply(self, record: Json) -> None:
        kind = record.get("type")
        if kind == "session":
            self.instructions, self.id = record["instructions"], record.get("id", self.id)
        elif kind == "steps":
            self.steps = [Step(step["author"], step["items"]) for step in record["steps"]]
        elif kind == "step":
            self.steps.append(Step(record["author"], record["items"]))
        elif kind == "item":
            self.steps[-1].add(record["item"])
        elif kind == "usage":
            self.totals = {key: total + record[key] for key, total in self.totals.items()}
            self.scale = record.get("scale", self.scale)

    def record(self, record: Json) -> None:
        if self.saving:
            try:
                if not (self.path and self.path.exists()):  # `git clean` may have taken it
                    self.path = self.create()
                append_line(self.path, json.dumps(record))
            except OSError as error:
                self.saving = False
                self.emit("notice", text=f"This session is not being saved ({cause(error)}).")
        self.apply(record)

    def add(self, author: str, items: list[Json]) -> None:
        self.record({"type": "step", "author": author, "items": items})

    def create(self) -> Path:
        head = {"type": "session", "format": SESSION_FORMAT, "id": self.id, "instructions": self.instructions}
        records = (head, self.snapshot(self.steps), {"type": "usage", **self.totals, "scale": self.scale})
        path = self.places.own(f"sessions/{self.name}.jsonl")
        write_whole(path, hide("".join(json.dumps(record) + "\n" for record in records)).encode(), 0o600)
        return path

    def resume(self) -> None:
        files = [path for path in self.places.own_folder.glob("sessions/*.jsonl") if resolved(path) == path]
        if not files:
            raise Failure("This project has no session to resume. Leave out --resume to begin one.")
        records = json_lines(latest := max(files, key=lambda path: path.stat().st_mtime_ns))
        head = pick(dict, next(records, None))
        if pick(int, head, "format") != SESSION_FORMAT:
            raise Failure(f"{latest} is damaged or was written by a newer codehamr. Update, or move the file away.")
        for record in itertools.chain([head], records):
            with contextlib.suppress(LookupError, TypeError, ValueError, AttributeError):  # a damaged record
                self.apply(record)
        self.steps = list(itertools.dropwhile(lambda step: step.author != "user", self.steps))
        self.call_ids = {item["call_id"] for step in self.steps for item in step.items if "call_id" in item}

    def items(self, identity: str) -> list[Json]:
        """The request's input. Every call gets a result, and reasoning goes back only to its own author."""
        items = []
        for step in self.steps:
            items += step.items if step.author == identity else without_reasoning(step.items)
            items += [result_item(call_id, INTERRUPTED) for call_id in step.unanswered]
        return items


# ━━ 16 Context ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# Each request is the last one plus new items, so the server's cache holds, until one large shrink makes room.


def shrunk(steps: list[Step], budget: float) -> list[Step]:
    """Keeps the newest tenth of the budget whole and makes stubs of the rest; then the oldest stubs go, and last the
    earlier prompts. The current prompt always stays, and as much of the newest step as fits."""
    prompt, newest, boundary, spent = latest_prompt(steps), steps[-1], len(steps) - 1, 0.0
    while boundary and (spent := spent + steps[boundary - 1].weight) < budget / 10:
        boundary -= 1
    kept = [step.stubbed(int(budget / 3) if step.is_answer() else 120) for step in steps[:boundary]]  # it may be a plan
    kept, longest = kept + steps[boundary:], int(budget * 4)
    while newest is not prompt and prompt.weight + kept[-1].weight > budget and longest > 40:
        kept[-1] = newest.stubbed(longest := longest * 2 // 3)
    if newest is not prompt and prompt.weight + kept[-1].weight > budget:
        kept.pop()
    stubs = [step for step in kept[:-1] if step.author != "user"]
    prompts = [step for step in kept[:-1] if step.author == "user" and step is not prompt]
    excess = weight_of(kept) - budget * 0.8
    if excess > weight_of(stubs):  # dropping any step costs the whole cache, so many go at once
        excess = weight_of(kept) - budget / 2
    elif weight_of(stubs) > budget / 3:
        excess = max(excess, weight_of(stubs) - budget / 6)
    for step in stubs + sorted(prompts, key=lambda step: step.weight < budget / 4):  # a long paste goes first
        if excess > 0:
            kept.remove(step)
            excess -= step.weight
    return list(itertools.dropwhile(lambda step: step.author != "user", kept))


class Context:
    """One session in the window of one client."""

    def __init__(self, session: Session, client: Client, watcher: Watcher, emit: Emit) -> None:
        self.session, self.client, self.watcher, self.emit = session, client, watcher, emit
        self.fields = {"instructions": session.instructions, "tools": TOOLS, "session_id": session.id}
        self.harness = weigh([session.instructions, TOOLS])
        self.shrinks = self.last_count = 0

    def budget(self, steps: list[Step]) -> float:
        """The weight that the steps may have, after the instructions, the schemas and room for a reply. The server has
        not counted the newest step yet, so that one gets no discount."""
        window, wish, scale = self.client.window, self.client.profile.max_tokens, self.session.scale
        reserve = max(min(window / 5, MAX_REPLY_TOKENS), window / 10, min(wish, window / 2))
        room = (window - reserve) / scale - self.harness
        return room - min(weight_of(steps[-1:]), room * scale) * max(1 / scale - 1, 0)

    def fits(self, steps: list[Step]) -> bool:
        return weight_of(steps) <= self.budget(steps)

    def tokens(self, steps: list[Step]) -> int:
        return int(self.session.scale * (self.harness + weight_of(steps)))

    def require_room(self, prompt: Step) -> None:
        if not self.fits([prompt]):
            sizes = f"about {self.tokens([prompt]):,} tokens, and the window of {self.client.window:,}"
            cure = RAISE_WINDOW if self.client.window < self.client.profile.window else "Or raise context_size."
            raise Failure(f"The prompt and instructions need {sizes} must also hold a reply.\nShorten them. {cure}")

    def shrink(self) -> None:
        self.require_room(latest_prompt(self.session.steps))
        changed = some(self.watcher.shown(self.watcher.changed()), 20)
        reminder = f"{NOTE}Older steps were shortened. Files you have changed: {changed}.\n" if changed else ""
        steps = shrunk(self.session.steps, self.budget(self.session.steps) - weigh(reminder))
        if results := [item for step in steps for item in step.items if "output" in item]:
            results[-1]["output"] = reminder + results[-1]["output"]
        self.session.record(self.session.snapshot(steps))
        self.shrinks, self.last_count = self.shrinks + 1, 0
        self.emit("shrink", tokens=self.tokens(steps))

    def request(self) -> Reply:
        """Sends what fits. If the server refuses it or silently cuts it, learns from that and sends less."""
        client, session, refused = self.client, self.session, None
        for _ in range(6):
            if not self.fits(session.steps):
                self.shrink()
            items, guess = session.items(client.identity), self.tokens(session.steps)
            most = min(client.profile.max_tokens or MAX_REPLY_TOKENS, int((client.window - guess) * 0.9))
            if (items, most) == refused:
                break
            self.emit("status", used=guess, window=client.window)
            try:
                reply = client.complete(self.fields, items, max(most, 32), self.emit)
                self.account(reply, items, guess)
                return reply
            except Overflow as overflow:
                (said, named), refused = overflow.args, (items, most)
                window = named or client.served or max(int(guess * 0.9), min(client.window // 2, 4096))
                if window < client.window:
                    client.window = window
                else:  # the window was known, so the guess was too low
                    session.scale *= min(max(client.window / guess, 1.1), 4)
                self.emit("notice", text=f"{said} Going on in a window of {client.window:,} tokens.")
        raise Failure(f"The conversation does not fit the server's window, however it is shortened.\n{RAISE_WINDOW}")

    def was_cut(self, counted: int, items: list[Json], guess: int) -> bool:
        """Ollama drops old messages without a word. It then counts fewer tokens than before, or than is possible."""
        client = self.client
        may_cut = client.is_ollama or not (client.profile.key or client.served)
        if not may_cut or counted <= 256 or guess <= max(2048, client.served / 2):
            return False
        if counted < self.last_count or 0 < client.served < guess:
            return True
        return counted < guess * 0.6 and counted < len(re.sub(r"(.)\1{3,}", "", str(texts(items)))) / 8

    def account(self, reply: Reply, items: list[Json], guess: int) -> None:
        counted, written, scale = reply.tokens("input"), reply.tokens("output"), self.session.scale
        plain = without_reasoning(items)  # templates may leave old reasoning out
        cut = self.was_cut(counted, plain, guess)
        if counted and not cut:
            scale = min(max(scale * counted / guess, 0.2), 5)
        usage = {"input_tokens": counted, "output_tokens": written, "cost": reply.cost()}
        self.session.record({"type": "usage", **usage, "scale": scale})
        self.emit("usage", **usage, seconds=round(time.monotonic() - reply.began, 3))
        self.emit("status", used=(counted or guess) + written, cost=self.session.totals["cost"])
        if cut:
            window = self.client.served or max(1 << (max(counted, self.last_count) - 1).bit_length(), 2048)
            raise Overflow(f"The server silently cut the prompt. {RAISE_WINDOW}", window)
        self.last_count = counted if len(plain) == len(items) else 0


# ━━ 17 Agent loop ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# Emits events and asks questions, and knows nothing of the terminal. KeyboardInterrupt cancels a turn at any moment.

LIVE_EVENTS = (*DELTAS.values(), "phase", "output", "status")  # for a screen only; neither logged nor printed


class Agent:
    def __init__(self, options: argparse.Namespace, emit: Emit, ask: Ask) -> None:
        self.options, self.listener, self.hinted = options, emit, False
        self.places = Places()
        self.config = Config(self.places)
        if self.config.logging:
            with contextlib.suppress(OSError):
                write_whole(self.places.own("log.txt"), b"", 0o600)
        self.gate = Gate(options.yolo, options.readonly, ask, self.emit)
        self.confirm = None if options.yolo else ask
        self.watcher = Watcher(self.places, self.emit)
        self.ledger = Ledger(self.watcher)
        named = options.model in self.config.profiles
        self.first_profile = options.model if named else self.config.active
        self.url = os.environ.get("CODEHAMR_URL", "").strip()  # it overrides the first profile only
        self.session = self.new_session()
        if options.resume:
            self.session.resume()
        self.use(self.first_profile, "" if named else options.model)

    def use(self, name: str, model: str = "", config: Config | None = None) -> None:
        url = self.url if name == self.first_profile else ""
        self.client = Client((config or self.config).profile(name, self.confirm, model, url))
        self.context = Context(self.session, self.client, self.watcher, self.emit)

    def new_session(self) -> Session:
        return Session(self.places, session_instructions(self.places, self.pinned, self.emit), self.emit)

    def clear(self) -> None:
        self.session = self.new_session()
        self.context = Context(self.session, self.client, self.watcher, self.emit)
        self.session.record({"type": "cleared"})  # so that --resume does not bring the old conversation back

    @property
    def pinned(self) -> str:
        return self.options.check or self.config.check

    @property
    def room(self) -> int:
        """Characters for one result: about an eighth of the window, and more of a tiny one."""
        return min(max(self.client.window // 2, min(self.client.window, 4000)), 40_000)

    def emit(self, kind: str, **fields: Any) -> None:
        if self.config.logging and kind not in LIVE_EVENTS:
            with contextlib.suppress(OSError):
                entry = "\n".join(f"  {key}: {value}" for key, value in fields.items())
                append_line(self.places.own("log.txt"), f"{time.strftime('%H:%M:%S')} {kind}\n{entry}")
        self.listener(kind, **fields)

    def turn(self, prompt: str) -> Json:
        """Always ends in a verdict."""
        self.ledger, self.gate.unasked, before = Ledger(self.watcher), False, self.session.totals
        scale = self.session.scale
        try:
            self.emit("prompt", text=prompt)
            self.emit("phase", text="asking the server")
            self.client.survey(self.emit)
            self.context.require_room(Step("user", [message("user", prompt)]))
            self.session.add("user", [message("user", prompt)])
            self.announce_check()
            outcome = self.loop()
        except KeyboardInterrupt:
            outcome = Outcome("cancelled")
        except (Failure, OSError) as error:
            outcome = Outcome("error", hide(cause(error)))
            self.session.scale = min(self.session.scale, scale)  # overflows that nothing cured must not bar all prompts
        spent = {key: round(self.session.totals[key] - before[key], 9) for key in before}
        ending = verdict(outcome.status, outcome.reason, **self.ledger.facts(outcome), **spent)
        if self.pinned and outcome.status == "verified":
            ending["check"] = self.pinned
        self.watcher.save_byproducts()
        if self.session.path:
            self.session.record({"type": "verdict", **ending})
        self.emit("verdict", **ending)
        return ending

    def announce_check(self) -> None:
        """The instructions stay as the session began, so a check that was pinned or dropped since needs a note."""
        notes = texts([item for step in self.session.steps if step.author == "codehamr" for item in step.items])
        told = [text for text in (UNPINNED, self.session.instructions, *notes) if PINNED in text or UNPINNED in text]
        if (rule := f"{PINNED} `{self.pinned}`" if self.pinned else UNPINNED) not in told[-1]:
            self.note(rule)

    def loop(self) -> Outcome:
        stalls, rejections, unfinished = 0.0, 0, ""
        for _ in range(self.options.max_steps):
            text, calls, cut = self.step()
            if calls:
                news = [self.answer(call) for call in calls]
                stall, unfinished = "" if any(news) else "kept repeating the same calls", ""
            elif cut or not text.strip():
                self.note(f"Your reply was cut off. Go on, briefly. If it was a call: {SMALLER}" if cut else EMPTY)
                stall, unfinished = f"kept sending {'cut-off' if cut else 'empty'} replies", unfinished + text
            else:
                self.emit("reply", text=unfinished + text)
                outcome = self.conclude(unfinished + text)
                if not outcome.advice or rejections == MAX_REJECTIONS:
                    return outcome
                self.emit("rejection", text=outcome.reason)
                self.note(f"Not accepted: {outcome.reason}. {outcome.advice}")
                stall, unfinished, rejections = "", "", rejections + 1
            stalls = stalls + 1 if stall else max(stalls - 0.5, 0)
            if stalls >= MAX_STALLS:
                return Outcome("unverified", f"stopped, because the model {stall}")
        return Outcome("unverified", f"stopped at the limit of {self.options.max_steps} steps")

    def note(self, text: str) -> None:
        self.session.add("codehamr", [message("user", NOTE + text)])

    def step(self) -> tuple[str, list[Call], bool]:
        reply = self.context.request()
        text, sent = "".join(reply.deltas), reply.of("function_call")
        if reply.cut:
            text = without_repetition(text)
        if not sent:
            text, sent, unclosed = split_printed_calls(text)
            reply.cut |= unclosed
            if not self.hinted and (sent or re.search(LEAKED_CALL, text)):
                self.hinted = True
                self.emit("notice", text="A call came as text. Check the server's tool parser and chat template.")
        calls = [repair_call(item, self.session.call_ids) for item in sent]
        said = message("assistant", text)
        if phases := [item["phase"] for item in reply.of("message") if item.get("phase")]:
            said["phase"] = phases[-1]
        items = ([said] if text.strip() else []) + [call.item for call in calls]
        if items:
            self.session.add(self.client.identity, items if reply.cut and not calls else reply.of("reasoning") + items)
        if calls and text.strip():
            self.emit("remark", text=text)
        return without_thoughts(text), calls, reply.cut

    def conclude(self, reply: str) -> Outcome:
        offers = [offer for offer in labelled("Receipt", reply) if not re.match(NOTHING + "($|[(—–-])", offer)]
        changed = self.watcher.changed()
        needed = offers or changed or self.ledger.tried_writing or (self.pinned and self.options.print)
        excuses = [rest for rest in labelled("Unverified", reply) if not (offers and re.match(NOTHING + "$", rest))]
        excuse = brief("".join(excuses[-1:]).strip().partition("\n")[0].strip("*_` "), 300)
        gave_up = Outcome("unverified", f"the model says: {excuse}") if excuses else None
        if self.gate.unasked:
            return Outcome("unverified", "a call was denied, with nobody to ask; --yolo approves everything")
        if needed and self.pinned:
            outcome = self.run_pinned()
            return gave_up if gave_up and outcome.advice else outcome
        if needed and self.ledger.was_denied and not (changed or offers):
            return gave_up or Outcome("unverified", "the change was denied")
        return gave_up or (self.ledger.judge(offers) if needed else self.ledger.unchanged())

    def run_pinned(self) -> Outcome:
        try:
            with self.client.kept_loaded():
                run = self.shell(self.pinned, MAX_COMMAND_SECONDS, approved=bool(self.options.check))
        except Denied:
            return Outcome("unverified", "the pinned check was not allowed to run")
        self.emit("result", tool="bash", text=run.output, failed=bool(run.status))
        if run.stopped == BY_THE_USER:
            raise KeyboardInterrupt
        return self.ledger.judge_pinned(run)

    def answer(self, call: Call) -> bool:
        """Runs a call and records its result. Returns whether that brought anything new."""
        tool, run = call.item["name"], None
        try:
            if call.error:
                self.ledger.tried_writing |= tool in ("write_file", "edit_file")
                raise Failure(call.error)
            with self.client.kept_loaded():
                run = self.shell(**call.arguments) if tool == "bash" else None
                output = run.output if run else hide(self.file_tool(tool, **call.arguments))
            failed = bool(run and fault_of(run))
        except (Failure, OSError, ValueError) as error:
            output, failed = hide(f"Error: {cause(error)}"), True
            self.ledger.was_denied |= isinstance(error, Denied)
        mark = hash((tool, *call.arguments.items(), output, len(self.watcher.journal), self.context.shrinks))
        repeated = mark in self.ledger.seen
        self.ledger.seen.add(mark)
        result = result_item(call.item["call_id"], REPEATED + output if repeated else output)
        self.session.record({"type": "item", "item": result})
        self.emit("result", tool=tool, text=output, failed=failed)
        if run and run.stopped == BY_THE_USER:
            raise KeyboardInterrupt
        return not repeated

    def shell(self, command: str, timeout: int = 0, approved: bool = False) -> Run:
        self.emit("call", tool="bash", text=command)
        refuse_stand_ins(command if approved else hide(command))  # a cloned "key" must not mask what is asked about
        if not approved:
            self.gate.require("Run this", ("run", command))
        self.emit("phase", text="running a command")
        seconds = min(timeout, MAX_COMMAND_SECONDS) if timeout > 0 else COMMAND_SECONDS
        return self.ledger.record(run_shell(command, seconds, self.room, self.watcher, self.emit))

    def file_tool(self, tool: str, path: str, **arguments: Any) -> str:
        if tool != "read_file" and path.endswith("/"):
            raise Failure(f"{path} names a folder. Name a file; its folders are created with it.")
        project = self.places.project
        file = resolved(project / os.path.expanduser(path))
        shown = file.relative_to(project).as_posix() if file.is_relative_to(project) else str(file)
        self.emit("call", tool=tool, text=shown)
        name = None if tool == "read_file" else self.watcher.name_of(file)
        self.ledger.tried_writing |= bool(name)
        if tool != "write_file" and not file.is_relative_to(project):  # a missed edit shows lines too
            if not os.path.lexists(file):  # small models invent absolute paths, which are not worth a question
                raise Failure(f"There is no {file}. Give a path relative to the project, such as {file.name}.")
            self.gate.require("Read this, outside the project")
        if tool == "read_file":
            return read_file(file, self.room, **arguments)
        after, grant = planned_text(before := current_text(file), arguments), edit_grant(file, project)
        data, rows = after.encode(errors="surrogateescape"), numbered_diff(before or "", after)
        self.emit("diff", rows=rows, asks=self.gate.asks(grant))
        self.gate.require(f"Write {shown}", grant)
        if current_text(file) != before:
            raise Failure(f"{shown} changed while the user was being asked. Read it again.")
        file.parent.mkdir(parents=True, exist_ok=True)
        self.watcher.scan_file("user", name)
        try:
            write_whole(file, data)
        finally:
            self.watcher.scan_file("tool", name)
        added, removed = (sum(row[0] == sign for row in rows) for sign in "+-")
        return f"{'Created' if before is None else 'Changed'} {shown}: {added} lines added, {removed} removed."


# ━━ 18 Lines and plain mode ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# What each event looks like, for every front end. All outside text passes `printable` on its way to a screen.

Line = list[tuple[str, str]]  # pieces of style and text; a style names colours and terminfo attributes
UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
BADGES = {
    "verified": ("green", "✓ VERIFIED"),
    "unverified": ("yellow", "✗ UNVERIFIED"),
    "error": ("red", "! ERROR"),
    "unchanged": ("dim", "○ unchanged"),
    "cancelled": ("dim", "■ cancelled"),
}
ANSWERS = r"(?is)y(es)?|a(lways)?|e(verything)?|no?\b.*"
VERBS = {"bash": "$", "read_file": "read", "write_file": "write", "edit_file": "edit"}


def printable(text: str) -> str:
    """Control characters are spelt out, so that they do nothing and hide nothing."""
    return UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], hide(text))


def block(style: str, text: str, lead: str = "") -> list[Line]:
    return [[(style, " " * len(lead) if n else lead), (style, row)] for n, row in enumerate(text.split("\n"))]


def dollars(cost: float) -> str:
    return f"${cost:.2f}" if cost >= 0.1 else f"${cost:.4f}"


def verdict_lines(event: Json) -> list[Line]:
    colour, badge = BADGES[event["status"]]
    headline, _, advice = event["reason"].partition("\n")
    if event["status"] == "unchanged":
        headline = f"no project file was changed, {headline}".removesuffix(", ")
    head = [(colour, badge)] if colour == "dim" else [(f"{colour} bold rev", f" {badge} ")]
    if event["red_green"]:
        head += [("", "  "), ("red", "red"), ("", " → "), ("green", "green")]
    lines = [[*head, (colour, f"  {headline}")] if headline else head]
    if advice:
        lines += block("", advice, "  ")
    details = (
        ("check", "", brief(event["check"], 300)),
        ("receipt", "bold", brief(event["receipt"], 300)),
        ("changed", "", some(event["changed"])),
        ("tests changed", "yellow", some(event["tests_changed"], 50)),
        ("still red", "red", some([brief(name) for name in event["still_red"]])),
    )
    width = max((len(label) for label, _, text in details if text), default=0)
    for label, style, text in details:
        if text:
            lines.append([(colour, " │ "), ("dim", f"{label:{width}}  "), (style, text)])
    return lines


def event_lines(kind: str, event: Json) -> list[Line]:
    text = event.get("text", "")
    if kind == "call":
        return block("bold", text, f"{VERBS[event['tool']]} ")
    if kind == "diff":
        rows = event["rows"]
        if len(rows) > 40 and not event["asks"]:
            rows = [*rows[:40], f"… {len(rows) - 40} more rows"]
        return [[({"+": "green", "-": "red"}.get(row[0], "dim"), f"  {row}")] for row in rows]
    if kind == "result" and (event["failed"] or event["tool"] == "bash"):
        *rows, last = text.split("\n")
        if len(rows) > 5:
            rows = [f"… {len(rows) - 4} more lines", *rows[-4:]]
        return [[("dim", f"  {row[:200]}")] for row in rows] + block("red" if event["failed"] else "dim", last, "  ")
    if kind == "rejection":
        return [[("yellow bold", "↩ Rejected: "), ("yellow", text)]]
    if kind == "retry":
        return block("yellow", f"{text}; trying again in {event['seconds']:g} s", "! ")
    if kind == "shrink":
        return block("dim", f"Made room: older steps were shortened to {event['tokens']:,} tokens.")
    if kind == "verdict":
        return verdict_lines(event)
    looks = {"notice": ("yellow", "! "), "info": ("", ""), "asked": ("cyan bold", "> "), "answer": ("dim", "  ")}
    return block(looks[kind][0], text, looks[kind][1]) if kind in looks else []


def put(stream: IO[str], text: str) -> bool:
    """A reader that has gone away loses its text and stops nothing."""
    with contextlib.suppress(OSError, AttributeError, ValueError):
        stream.write(text)
        stream.flush()
        return True
    return False


def put_lines(stream: IO[str], lines: list[Line]) -> None:
    if lines:
        put(stream, "".join(printable("".join(text for _, text in line)) + "\n" for line in lines))


def misses_the_choices(question: str, answer: str) -> bool:
    return " [y]es" in question and not re.fullmatch(ANSWERS, answer)


def typed_ahead() -> str:
    """The whole lines that wait at the keyboard."""
    if not sys.stdin.isatty():
        return ""
    text = ""
    if sys.platform == "win32":
        import msvcrt

        while msvcrt.kbhit():
            text += msvcrt.getwch().replace("\r", "\n")
    else:
        while select.select([0], [], [], 0.01)[0] and (line := sys.stdin.readline()):
            text += line
    return text


class Plain:
    """The line mode, for pipes, dumb terminals and Windows."""

    def __init__(self) -> None:
        self.open_line = ""  # the kind of text whose last line is unfinished
        self.queued = ""  # typed during a turn: the next prompt, and no answer to a question
        self.ended = False

    def emit(self, kind: str, **event: Any) -> None:
        streamed = kind in ("text", "reasoning") and event["text"]
        lines = event_lines(kind, event)
        if event.get("status") == "cancelled":
            self.open_line, self.queued = "^C", ""
        if self.open_line and (lines or kind == "usage" or (streamed and kind != self.open_line)):
            put(sys.stdout, "\n")
            self.open_line = ""
        if streamed:
            lead = "(thinking) " if kind == "reasoning" and not self.open_line else ""
            put(sys.stdout, lead + printable(event["text"]))
            self.open_line = kind
        put_lines(sys.stdout, lines)

    def read_line(self, question: str) -> str:
        put(sys.stdout, f"{printable(question)} ")
        if self.ended or not (line := sys.stdin.readline()):
            put(sys.stdout, "\n")
            raise EOFError
        return line

    def ask(self, question: str, secret: bool = False) -> str:
        self.queued += typed_ahead()
        if sys.platform != "win32" and sys.stdin.isatty():
            termios.tcflush(0, termios.TCIFLUSH)  # half a line is no answer either
        if secret and sys.stdin.isatty():
            import getpass

            return getpass.getpass(f"{question} ").strip()
        answer = self.read_line(question).rstrip()
        if not sys.stdin.isatty() and misses_the_choices(question, answer):
            self.emit("notice", text="The piped line is no answer, so no more are read. To send piped text, add -p.")
            self.ended = True  # it is data, and a later line of it must not approve anything
            raise EOFError
        return answer.strip()

    def read_prompt(self) -> str:
        """Lines that arrive at once were pasted, and make one prompt."""
        text, self.queued = self.queued or self.read_line(">"), ""
        return (text + typed_ahead()).strip()


# ━━ 19 Keys and editor ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# Touches nothing. Text from the keyboard becomes keys, and keys change a draft.

KEYS = {  # a name, its terminfo capability, and what xterm and the control keys send
    "up": ("kcuu1", "\x1b[A", "\x1bOA", "\x10"),
    "down": ("kcud1", "\x1b[B", "\x1bOB", "\x0e"),
    "left": ("kcub1", "\x1b[D", "\x1bOD", "\x02"),
    "right": ("kcuf1", "\x1b[C", "\x1bOC", "\x06"),
    "home": ("khome", "\x1b[H", "\x1bOH", "\x1b[1~", "\x01"),
    "end": ("kend", "\x1b[F", "\x1bOF", "\x1b[4~", "\x05"),
    "word left": ("kLFT5", "\x1bb", "\x1b[1;5D", "\x1b[1;3D"),
    "word right": ("kRIT5", "\x1bf", "\x1b[1;5C", "\x1b[1;3C"),
    "backspace": ("kbs", "\x7f", "\x08"),
    "delete": ("kdch1", "\x1b[3~"),
    "kill word": ("", "\x17", "\x1b\x7f"),
    "kill next word": ("", "\x1bd"),
    "kill left": ("", "\x15"),
    "kill right": ("", "\x0b"),
    "yank": ("", "\x19"),
    "newline": ("", "\n", "\x1b\r", "\x1b\n"),
    "enter": ("kent", "\r"),
    "tab": ("", "\t"),
    "cancel": ("", "\x03"),
    "eof": ("", "\x04"),
    "redraw": ("", "\x0c"),
    "suspend": ("", "\x1a"),
}
PASTE_START, PASTE_END = "\x1b[200~", "\x1b[201~"
KEY = re.compile(r"(?s)\x1b\[[0-?]{0,32}[ -/]?[@-~]|\x1bO.|\x1b[^\[O\x1b\x03]|[^\x00-\x1f\x7f]+|.")
UNFINISHED_KEY = re.compile(r"\x1b(\[[0-?]{0,32}[ -/]?|O)?\Z")
FOLDED = 0x100000  # a long paste stands in the draft as one private-use character, counted from here


class Keys:
    def __init__(self, capability: Callable[[str], str | None]) -> None:
        self.names = {capability(codes[0]): name for name, codes in KEYS.items()}
        self.names |= {code: name for name, codes in KEYS.items() for code in codes[1:]}
        self.pending, self.fed = "", 0.0
        self.paste: list[str] | None = None

    def feed(self, text: str) -> Iterator[tuple[str, str]]:
        """Yields names of keys, or "text" with what was typed or pasted."""
        if self.paste is None and time.monotonic() > self.fed + 0.3:
            self.pending = ""  # a lone Escape
        elif self.paste is not None and text == "\x03":
            text = PASTE_END + text  # the end of a paste was lost, and Ctrl+C must still work
        self.fed = time.monotonic()
        controls = re.search(r"[^\t\n\r -~\x80-\U0010ffff]", self.pending + text)
        if self.paste is None and not controls and re.search(r"\r[^\r]", text):
            text = PASTE_START + text + PASTE_END  # lines that arrive at once were pasted, marked or not
        text, at, self.pending = self.pending + text, 0, ""
        while at < len(text):
            if self.paste is not None:
                if (end := text.find(PASTE_END, at)) < 0:
                    kept = max(len(text) - len(PASTE_END), at)
                    self.paste.append(text[at:kept])
                    self.pending = text[kept:]
                    return
                yield "text", re.sub(r"\r\n?", "\n", "".join(self.paste) + text[at:end])
                self.paste, at = None, end + len(PASTE_END)
            elif UNFINISHED_KEY.match(text, at):
                self.pending = text[at:]
                return
            elif found := KEY.match(text, at):
                key, at = found[0], found.end()
                if key == PASTE_START:
                    self.paste = []
                elif key in self.names or key[0] >= " ":
                    yield self.names.get(key, "text"), key


@functools.lru_cache(4096)
def cells(character: str) -> int:
    if character != "\ufe0f" and unicodedata.category(character) in ("Mn", "Me", "Cf"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


def width_of(text: str) -> int:
    return len(text) if text.isascii() else sum(map(cells, text))


def fitting(text: str, width: int) -> int:
    """How many characters fit in so many cells."""
    head = text[: width * 4]
    if head.isascii():
        return min(len(text), width)
    return sum(used <= width for used in itertools.accumulate(map(cells, head)))


class Editor:
    def __init__(self) -> None:
        self.history, self.pastes = list[str](), list[str]()
        self.text, self.at, self.killed = "", 0, ""
        self.recalled, self.draft = 0, ""  # how far back in the history, and what was being typed before
        self.cycle: list[str] = []

    def set(self, text: str) -> None:
        self.text, self.at, self.recalled = text, len(text), 0

    def folded(self, text: str) -> str:
        if len(text) <= 1000 and text.count("\n") < 10:
            return text
        self.pastes.append(text)
        return chr(FOLDED + len(self.pastes) - 1)

    def unfolded(self, text: str, as_labels: bool = False) -> str:
        def shown(paste: str) -> str:
            return f"[pasted {len(paste.splitlines()):,} lines, {len(paste):,} characters]" if as_labels else paste

        marked = enumerate(self.pastes, FOLDED)
        return text.translate({mark: shown(paste) for mark, paste in marked if chr(mark) in text})

    def layout(self, width: int, secret: bool = False) -> list[tuple[int, int, str]]:
        """For each place that the cursor can take: its row, its column, and what is drawn there."""
        spots, row, column = [], 0, 0
        for character in self.text + "\n":
            drawn = " " if character == "\n" else "•" if secret else character
            if not drawn.isprintable():
                drawn = printable(self.unfolded(drawn, as_labels=True)).expandtabs(4)[:width]
            if column + (size := width_of(drawn)) > width:
                row, column = row + 1, 0
            spots.append((row, column, drawn))
            row, column = (row + 1, 0) if character == "\n" else (row, column + size)
        return spots

    def target(self, key: str) -> int:
        """Where a key moves to, or deletes up to."""
        before, after = self.text[: self.at][::-1], self.text[self.at :]
        reach = {"word left": r"\W*\w*", "kill word": r"\s*\S*", "home": ".*", "kill left": ".+|\n?"}
        reach |= {"word right": r"\W*\w*", "kill next word": r"\W*\w*", "end": ".*", "kill right": ".+|\n?"}
        backwards = key in ("left", "backspace", "word left", "kill word", "home", "kill left")
        if key in reach:
            length = len(re.findall(f"^(?:{reach[key]})", before if backwards else after)[0])
        else:  # one character with its accents
            onwards = before if backwards else after[1:]
            length = 1 + len(list(itertools.takewhile(lambda mark: unicodedata.category(mark) == "Mn", onwards)))
        return max(self.at - length, 0) if backwards else min(self.at + length, len(self.text))

    def climb(self, rows_down: int, width: int) -> None:
        spots = self.layout(width)
        row, column, _ = spots[self.at]
        if places := [at for at, (y, x, _) in enumerate(spots) if y == row + rows_down and x <= column]:
            self.at = places[-1]
        elif 0 <= (back := self.recalled - rows_down) <= len(self.history):
            self.draft = self.draft if self.recalled else self.text
            entry = self.history[-back] if back else self.draft
            self.set(self.folded(entry) if back and len(entry) > 4000 else entry)
            self.recalled = back

    def press(self, key: str, text: str, width: int, completions: Callable[[str], list[str]]) -> None:
        if key == "tab":
            self.cycle = self.cycle[1:] + self.cycle[:1] or completions(self.text)
            if self.cycle:
                self.set(self.cycle[0])
            return
        self.cycle = []
        if key in ("text", "newline", "yank"):
            added = self.killed if key == "yank" else self.folded(text) if key == "text" else "\n"
            self.text, self.at = self.text[: self.at] + added + self.text[self.at :], self.at + len(added)
        elif key in ("up", "down"):
            self.climb(1 if key == "down" else -1, width)
        elif key in ("backspace", "delete") or key.startswith("kill"):
            start, end = sorted((self.at, self.target(key)))
            self.killed = self.text[start:end] if key.startswith("kill") else self.killed
            self.text, self.at = self.text[:start] + self.text[end:], start
        else:
            self.at = self.target(key)


# ━━ 20 Screen ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# Turns events into finished lines, which are printed once, and into the live rows under them, which are redrawn. The
# real cursor rests hidden on the first live row, so a resize cannot make a redraw erase too much or too little.

XTERM = {"cuu1": "A", "ed": "J", "clear": "H\x1b[2J", "rmam": "?7l", "smam": "?7h", "civis": "?25l", "cnorm": "?25h"}
XTERM |= {"sgr0": "m", "bold": "1m", "dim": "2m", "rev": "7m", "setaf": "3%p1%dm"}  # each follows ESC [
COLOURS = {"red": "\x1b[31m", "green": "\x1b[32m", "yellow": "\x1b[33m", "cyan": "\x1b[36m"}  # wherever there is setaf
SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
PHASES = {"text": "writing", "reasoning": "thinking", "retry": "trying again in"}
MARKED = re.compile(r"(`[^`]+`|(?<![\w/*])\*\*[^\s*][^*]*(?<!\s)\*\*(?![\w/]))")


def terminfo() -> dict[str, str]:
    """This terminal's codes for drawing and for keys, or xterm's if it has no usable entry."""
    import curses

    with contextlib.suppress(curses.error):
        curses.setupterm()
        if curses.tigetstr("cuu1") and curses.tigetstr("ed"):
            entry = {name: curses.tigetstr(name) or b"" for name in [*XTERM, *(codes[0] for codes in KEYS.values())]}
            return {name: re.sub(r"\$<[^>]*>", "", code.decode("latin-1")) for name, code in entry.items()}
    return {name: f"\x1b[{code}" for name, code in XTERM.items()}


def duration(seconds: float) -> str:
    return f"{int(seconds)}s" if seconds < 60 else f"{int(seconds // 60)}m{int(seconds % 60):02}s"


def wrap(text: str, width: int, unwrapped: int = 1) -> list[str]:
    """Breaks between words and outside marked spans, under a hanging indent, until `unwrapped` rows' worth is left."""
    rows, width = [], max(width, 4)
    hang = " " * min(len(re.findall(r"^ *(?:[-*] +|\d+\.? +)?", text)[0]), width // 3)
    while fitting(text, width * unwrapped) < len(text):
        fit, head = max(fitting(text, width), len(hang) + 1), text[: width * 3]
        views = (MARKED.sub(lambda span: "x" * len(span[0]), head), head)
        cut = next((at for view in views if (at := view.rfind(" ", len(hang) + 1, fit + 1)) > 0), fit)
        rows.append(text[:cut])
        text = hang + text[cut:].removeprefix(" ")
    return [*rows, text]


def wrapped(line: Line, width: int) -> list[Line]:
    """The last piece of a line flows on under itself."""
    *lead, (style, text) = line
    indent = width_of("".join(piece for _, piece in lead))
    rows = wrap(text, width - indent) if indent < width * 0.6 else [text]
    return [[*([("", " " * indent)] if number else lead), (style, row)] for number, row in enumerate(rows)]


class Screen:
    def __init__(self) -> None:
        self.code = terminfo()
        self.code |= COLOURS if self.code["setaf"] and not os.environ.get("NO_COLOR") else {}
        self.status: Json = {"model": "starting", "used": 0, "window": 0, "cost": 0}
        self.finished: list[Line] = []
        self.last_kind = self.streaming = self.pending = self.phase = self.tail = ""
        self.fenced = False
        self.phase_began = self.turn_began = self.turn_seconds = self.stream_began = self.deltas = self.rate = 0.0
        self.measure()

    def measure(self) -> None:
        """The last column stays free, because terminals disagree about what writing there does."""
        columns, rows = os.get_terminal_size(1)
        self.width, self.height = max((columns or 80) - 1, 5), rows or 24

    def finish(self, kind: str, lines: list[Line]) -> None:
        """A blank line parts one kind of thing from the next."""
        if lines:
            attached = kind in (self.last_kind, "diff", "result", "answer") or not self.last_kind
            self.finished += lines if attached else [[], *lines]
            self.last_kind = kind

    def styled(self, row: str) -> Line:
        if self.streaming == "reasoning" or row.lstrip().startswith("```"):
            return [("dim", row)]
        if self.fenced or re.match(r"#+ ", row):
            return [("cyan" if self.fenced else "bold", row)]
        pieces = enumerate(MARKED.split(row))
        return [("", p) if n % 2 == 0 else ("cyan", p[1:-1]) if p[0] == "`" else ("bold", p[2:-2]) for n, p in pieces]

    def flow(self, ended: bool = False) -> None:
        """Finishes the streamed rows that can no longer change. The terminal wraps code itself, so it copies whole."""
        if ended and self.pending:
            self.pending += "\n"
        *lines, self.pending = hide(self.pending).expandtabs(4).split("\n")
        for line in lines:
            if line.strip() or self.fenced:
                rows = [line.rstrip()] if self.fenced else wrap(line.rstrip(), self.width)
                self.finish(self.streaming, [self.styled(row) for row in rows])
                self.fenced ^= self.streaming == "text" and line.lstrip().startswith("```")
            elif self.last_kind:
                self.last_kind = "paragraph"
        if not self.fenced:
            *rows, self.pending = wrap(self.pending, self.width, 2)
            self.finish(self.streaming, [self.styled(row) for row in rows])

    def take(self, kind: str, event: Json) -> None:
        now, lines = time.monotonic(), event_lines(kind, event)
        if lines or kind in ("usage", "close") or (kind in ("text", "reasoning") and kind != self.streaming):
            self.flow(ended=True)
            self.streaming, self.fenced = kind, False
        if kind not in ("call", "diff", "result"):  # what will run, or what ran, is shown as it is
            lines = [row for line in lines for row in wrapped(line, self.width)]
        self.finish(kind, lines)
        phase = event["text"] if kind == "phase" else "" if kind == "ready" else PHASES.get(kind, self.phase)
        if phase != self.phase:
            self.phase, self.phase_began = phase, now + (event["seconds"] if kind == "retry" else 0)
        if kind in DELTAS.values():
            self.pending += "" if kind == "arguments" else event["text"]
            self.stream_began, self.deltas = self.stream_began or now, self.deltas + 1
            self.rate = self.deltas / (now - self.stream_began) if now > self.stream_began + 0.5 else self.rate
        elif kind == "usage" and self.deltas > 3 and event["seconds"] > 0.2:
            self.rate = event["output_tokens"] / event["seconds"] or self.rate
        elif kind == "status":
            self.status |= event
        elif kind in ("output", "result", "verdict"):
            self.tail = event["text"].rstrip() if kind == "output" else ""
        if kind in ("usage", "prompt"):
            self.stream_began = self.deltas = 0
        if kind in ("prompt", "verdict"):
            self.turn_began, self.turn_seconds = (now, 0) if kind == "prompt" else (0, now - (self.turn_began or now))

    def activity_rows(self, waiting_for_user: bool) -> list[Line]:
        rows = [self.styled(row) for row in wrap(self.pending[-3 * self.width :], self.width) if self.pending]
        rows += [[("dim", f"  {row}")] for row in self.tail.split("\n")[-5:] if self.tail] or [[]]
        if self.phase and not waiting_for_user:
            waited = time.monotonic() - self.phase_began
            clock = f"{duration(1 - waited if waited < 0 else waited)} · Ctrl+C cancels"
            rows.append([("cyan", SPINNER[int(waited * 10) % 10]), ("", f" {self.phase} "), ("dim", clock)])
        return rows

    def editor_rows(self, editor: Editor, mark: str, active: bool, secret: bool = False) -> list[Line]:
        spots, most = editor.layout(self.width - 2, secret), max(self.height // 2, 1) if active else 1
        cursor, lines = spots[editor.at], dict[int, Line]()
        for (row, at_cursor), group in itertools.groupby(spots, lambda spot: (spot[0], spot is cursor)):
            line = lines.setdefault(row, [("cyan bold" if active else "dim", "  " if row else f"{mark} ")])
            style = "dim" if not active else "rev" if at_cursor else ""
            line.append((style, "".join(drawn for _, _, drawn in group)))
        first = max(cursor[0] - most + 1, 0)
        return list(lines.values())[first : first + most]

    def status_row(self) -> str:
        status, seconds = self.status, time.monotonic() - self.turn_began if self.turn_began else self.turn_seconds
        parts = [
            status["model"],
            status["window"] and f"{status['used'] / status['window']:.0%} of {status['window'] / 1024:.0f}k",
            seconds and duration(seconds),
            self.rate and f"{self.rate:.0f} tok/s",
            status["cost"] and dollars(status["cost"]),
        ]
        return " · ".join(part for part in parts if part)

    def paint(self, line: Line, width: int = MAX_PROMPT_BYTES) -> str:
        painted = ""
        for style, text in line:
            text = printable(text).replace("\n", "\\n").expandtabs(4)
            text = text[: fitting(text, max(width, 0))]
            width -= width_of(text)
            codes = "".join(self.code.get(name, "") for name in style.split())
            painted += f"{codes}{text}{self.code['sgr0']}" if codes and text else text
        return painted

    def draw(self, live: list[Line]) -> None:
        """A frame is one write. It erases from the second column, or tmux would keep a copy of a cleared screen."""
        code, finished, self.finished = self.code, self.finished, []
        rows = [self.paint(row, self.width) for row in live[-max(self.height - 1, 1) :]]
        frame = f"\r {code['ed']}\r" + "".join(self.paint(line) + "\r\n" for line in finished)
        put(sys.stdout, frame + code["rmam"] + "\r\n".join(rows) + code["smam"] + "\r" + code["cuu1"] * (len(rows) - 1))


# ━━ 21 Terminal ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# One thread reads keys and draws, so typing and Ctrl+C never wait for the agent. Every exit restores the terminal.

TYPING_PAUSE = 1.0  # seconds without a key before a question takes over from an empty draft


class Terminal:
    """The agent's thread calls `emit`, `ask` and `read_prompt`, and handles signals. The rest runs under `lock`."""

    def __init__(self) -> None:
        self.screen, self.cooked, self.lock = Screen(), termios.tcgetattr(0), threading.RLock()
        self.keys, self.editor, self.answer = Keys(self.screen.code.get), Editor(), Editor()
        self.events: queue.SimpleQueue[tuple[str, Json]] = queue.SimpleQueue()
        self.wakeup, self.waker = os.pipe()
        self.wanted: Json = {}  # what the agent waits for: a prompt, or the answer to a question with this "text"
        self.queued: list[str] = []
        self.woken = self.answering = self.quitting = self.closed = False
        self.hint, self.last_key, self.typed, self.interrupted = "", "", 0.0, 0.0
        self.crash: Exception | None = None
        self.completions: Callable[[str], list[str]] = lambda _: []
        self.on_typing: Callable[[], object] = lambda: None

    def __enter__(self) -> Terminal:
        self.set_raw(True)
        signal.signal(signal.SIGWINCH, lambda *_: self.emit("resize"))
        signal.signal(signal.SIGCONT, lambda *_: self.emit("continue"))
        signal.signal(signal.SIGTSTP, self.suspend)
        self.thread = background(self.run)
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.emit("close")
            self.thread.join(5)
        finally:
            self.set_raw(False)
        if self.crash:
            raise self.crash

    def emit(self, kind: str, **event: Any) -> None:
        self.events.put((kind, event))
        if not self.woken:
            self.woken = True
            os.write(self.waker, b".")

    def request(self, kind: str, **event: Any) -> str:
        replies: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self.emit(kind, replies=replies, **event)
        if (reply := replies.get()) is None:
            raise EOFError
        return reply

    def ask(self, question: str, secret: bool = False) -> str:
        return self.request("question", text=question, secret=secret)

    def read_prompt(self) -> str:
        return self.request("ready")

    def set_raw(self, raw: bool) -> None:
        mode: list[Any] = [*self.cooked[:6], list(self.cooked[6])]
        if raw:
            mode[0] &= ~(termios.ICRNL | termios.INLCR | termios.IXON)
            mode[3] &= ~(termios.ECHO | termios.ICANON | termios.ISIG | termios.IEXTEN)
            mode[6][termios.VMIN], mode[6][termios.VTIME] = 1, 0
        with contextlib.suppress(termios.error):  # the terminal may be gone
            termios.tcsetattr(0, termios.TCSANOW, mode)
        put(sys.stdout, self.screen.code["civis"] + "\x1b[?2004h" if raw else self.screen.code["cnorm"] + "\x1b[?2004l")

    def suspend(self, *_: object) -> None:
        with self.lock:
            self.screen.draw([])
            self.set_raw(False)
            signal.signal(signal.SIGTSTP, signal.SIG_DFL)
            os.kill(0, signal.SIGTSTP)  # the whole group, since a frozen build has a parent of its own
            signal.signal(signal.SIGTSTP, self.suspend)
            self.set_raw(True)
        self.emit("resize")

    def signal_agent(self, number: int) -> None:
        signal.pthread_kill(threading.main_thread().ident or 0, number)

    def run(self) -> None:
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        try:
            while True:
                with self.lock:
                    self.update(decode)
                if self.closed:
                    return
                ticking = not self.answering and (self.screen.phase or "text" in self.wanted)
                if not select.select([0], [], [], 0.02 if ticking else 0)[0]:  # only a key may hurry a frame
                    select.select([0, self.wakeup], [], [], 0.08 if ticking else None)
        except Exception as error:
            self.crash = None if isinstance(error, (OSError, EOFError)) else error  # or the terminal hung up
            self.signal_agent(signal.SIGTERM)

    def update(self, decode: Callable[[bytes], str]) -> None:
        self.screen.measure()
        if select.select([self.wakeup], [], [], 0)[0]:
            os.read(self.wakeup, 4096)
        self.woken = False
        for _ in range(self.events.qsize()):
            kind, event = self.events.get()
            self.screen.take(kind, event)
            self.closed |= kind == "close"
            if "replies" in event:
                self.wanted, self.answering, self.answer, self.interrupted = event, False, Editor(), 0
            elif kind == "continue":
                self.set_raw(True)
        self.hand_out()
        if not self.closed and select.select([0], [], [], 0)[0]:
            for key, text in self.keys.feed(decode(self.read_keys())):
                self.press(key, text)
                self.hand_out()
        self.screen.flow()
        self.screen.draw([] if self.closed else self.live_rows())

    def read_keys(self) -> bytes:
        if not (data := os.read(0, 1 << 16)):
            raise EOFError
        while 64 < len(data) < MIB and select.select([0], [], [], 0.005)[0] and (more := os.read(0, 1 << 16)):
            data += more  # the rest of a paste
        return data

    def reply(self, text: str | None) -> None:
        self.wanted["replies"].put(text)
        self.wanted, self.answering = {}, False

    def hand_out(self) -> None:
        """Gives the agent its next prompt, and lets a question take the keys if no typing is under way."""
        if self.wanted and self.quitting:
            self.reply(None)
        elif "text" in self.wanted:
            at_rest = not self.editor.text and time.monotonic() > self.typed + TYPING_PAUSE
            self.answering |= at_rest or self.last_key == "enter"
        elif self.wanted and self.queued:
            self.screen.take("asked", {"text": self.editor.unfolded(self.queued[0], as_labels=True)})
            self.reply(self.editor.unfolded(self.queued.pop(0)))

    def press(self, key: str, text: str) -> None:
        editor, idle = self.answer if self.answering else self.editor, self.wanted and "text" not in self.wanted
        self.quitting |= key == self.last_key == "cancel" or (key == "eof" and not editor.text)
        self.last_key, self.typed, self.hint = key, time.monotonic(), "Ctrl+C again quits" if key == "cancel" else ""
        if not idle and (key == "cancel" or (self.quitting and (self.wanted or self.screen.phase))):
            self.editor.set("\n".join(filter(None, [*self.queued, self.editor.text])))
            self.queued, self.wanted, self.answering = [], {}, False
            if self.typed > self.interrupted + 0.2:  # or the agent is still acting on the last one
                self.interrupted = self.typed
                self.signal_agent(signal.SIGINT)
        elif key == "enter" and self.answering:
            self.submit_answer()
        elif key == "enter":
            if editor.text.strip():
                self.queued.append(editor.text)
            editor.set("")
        elif key == "tab" and "text" in self.wanted:
            self.answering = True
        elif key == "redraw":
            editor.set("")
            if "text" not in self.wanted:  # what is asked about stays
                put(sys.stdout, self.screen.code["clear"])
        elif key == "suspend":
            self.signal_agent(signal.SIGTSTP)
        elif key != "cancel":
            editor.press("delete" if key == "eof" else key, text, self.screen.width - 2, self.completions)
            if editor is self.editor and editor.text[:1] not in "/":
                self.on_typing()

    def submit_answer(self) -> None:
        """Words that answer no yes-or-no question were meant for the draft, and go there."""
        text, asked = self.answer.unfolded(self.answer.text), self.wanted["text"].partition(" [y]es")[0]
        if misses_the_choices(self.wanted["text"], text.strip()):
            self.editor.set(self.editor.text + self.editor.folded(text))
            self.answer, self.hint = Editor(), "Answer with one of the letters, then Enter"
            return
        self.screen.take("answer", {"text": f"{asked} {'' if self.wanted['secret'] else text}"})
        self.screen.phase_began = time.monotonic()
        self.reply(text.strip())

    def live_rows(self) -> list[Line]:
        screen, editor, question = self.screen, self.editor, self.wanted.get("text")
        rows = screen.activity_rows(bool(question))
        for text in self.queued:
            rows.append([("dim", f"queued: {brief(editor.unfolded(text, as_labels=True), screen.width)}")])
        if question:
            rows += wrapped([("yellow bold" if self.answering else "dim", question)], screen.width)
        if self.answering:
            rows += screen.editor_rows(self.answer, "?", True, self.wanted["secret"])
        if editor.text or not self.answering:
            rows += screen.editor_rows(editor, ">", not self.answering)
        offered = "  ".join(name.split()[-1] for name in (editor.cycle or self.completions(editor.text))[:20])
        if question and editor.text and not self.answering:
            return [*rows, [("yellow", "  Tab to answer; your draft is kept")]]
        return [*rows, [("dim", f"  {self.hint or offered or screen.status_row()}")]]


# ━━ 22 Conversation ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# The interactive session on either front end: prompts, slash commands and the first run.

OPENROUTER_URL = "https://openrouter.ai/api/v1"
SERVER_MENU = """\
  1  Try again. No server yet? Install Ollama, then: ollama pull {}
  2  Use OpenRouter, with an API key
  3  Use a server at another address (llama.cpp, LM Studio, vLLM)"""
KEY_HELP = """
Enter sends, or queues while a turn runs. Alt+Enter or Ctrl+J: a new line.
Up and Down recall prompts. Tab completes commands. Ctrl+L clears the prompt.
Ctrl+C cancels the turn, and quits if pressed again. Ctrl+D quits."""


class Conversation:
    def __init__(self, agent: Agent, front: Plain | Terminal) -> None:
        self.agent, self.front, self.warmed, self.cancelled = agent, front, False, False
        self.commands: dict[str, tuple[Callable[[str], object], str, str]] = {
            "/models": (self.models, "[NAME | --default]", "list profiles, select one, or set your default"),
            "/model": (self.model, "[QUERY]", "pick one of the server's models for this session"),
            "/clear": (self.clear, "", "forget the conversation and the prompt history"),
            "/cost": (self.cost, "", "show tokens and cost so far"),
            "/help": (self.help, "", "show commands and keys"),
            "/exit": (self.exit, "", "quit"),
        }
        self.history = [entry for entry in json_lines(agent.places.own_folder / "history") if isinstance(entry, str)]
        if isinstance(front, Terminal):
            front.editor.history, front.completions, front.on_typing = self.history, self.completions, self.warm

    def say(self, text: str) -> None:
        self.front.emit("info", text=text)

    def begin(self, prompt: str) -> None:
        self.say(f"codehamr {VERSION} in {self.agent.places.project}\n/help lists commands and keys.")
        said = [item for step in self.agent.session.steps for item in step.items if item["type"] == "message"]
        for item in [item for item in said if not item["content"].startswith(NOTE)][-2:]:
            self.front.emit("asked" if item["role"] == "user" else "info", text=brief(item["content"], 400))
        self.probe(offer_help=True)
        if prompt:
            self.front.emit("asked", text=prompt)
            self.handle(prompt)

    def run(self, prompt: str) -> None:
        self.guarded(lambda: self.begin(prompt))
        while True:
            try:
                line, self.cancelled = self.front.read_prompt(), False
                self.guarded(functools.partial(self.handle, line))
            except KeyboardInterrupt:  # the terminal counts its own Ctrl+C
                if self.cancelled and isinstance(self.front, Plain):
                    return
                self.cancelled = True
                self.say("\nCtrl+C again quits" if isinstance(self.front, Plain) else "cancelled")

    def guarded(self, action: Callable[[], object]) -> None:
        try:
            action()
        except (Failure, OSError) as error:
            self.front.emit("notice", text=cause(error))
        except KeyboardInterrupt:
            self.say("cancelled")

    def handle(self, line: str) -> None:
        if not line.strip():
            return
        if self.history[-1:] != [line]:
            self.history.append(line)
            with contextlib.suppress(OSError):
                append_line(self.agent.places.own("history"), json.dumps(line))
        word, _, argument = line.strip().partition(" ")
        if not re.fullmatch(r"/[A-Za-z]+", word) or (os.path.exists(word) and not self.completions(word)):
            self.warmed = True
            self.cancelled = self.agent.turn(line)["status"] == "cancelled"
            return
        names = [word.lower()] if word.lower() in self.commands else self.completions(word.lower())
        if len(names) != 1 or (names == ["/clear"] and line.lower().split() != names):  # nothing is erased on a guess
            raise Failure(f"There is no command {brief(line, 40)}. Commands: {', '.join(self.commands)}.")
        self.guarded(self.reload)
        self.commands[names[0]][0](argument.strip())

    def reload(self) -> None:
        """A profile that was edited takes effect at once. If the file is broken, the running settings stay."""
        agent, profile, config = self.agent, self.agent.client.profile, Config(self.agent.places)
        old = agent.config.profiles.get(profile.name, {})
        if (new := config.profiles.get(profile.name, old)) != old:
            agent.use(profile.name, profile.model if new.get("llm") == old.get("llm") else "", config)
            self.show_status()
        agent.config = config

    def completions(self, text: str) -> list[str]:
        if not text.startswith("/"):
            return []
        profiles = [f"/models {name}" for name in (*self.agent.config.profiles, "--default")]
        models = [f"/model {name}" for name in self.agent.client.models]
        return [choice for choice in (profiles + models if " " in text else self.commands) if choice.startswith(text)]

    def show_status(self) -> None:
        agent, client = self.agent, self.agent.client
        used = agent.context.tokens(agent.session.steps) if agent.session.steps else 0
        window = client.window if client.surveyed else 0
        self.front.emit("status", model=client.profile.model, used=used, window=window, **agent.session.totals)

    def warm(self) -> None:
        """While the user types a first prompt, a local server reads everything that will come before it."""
        agent, client, ledger = self.agent, self.agent.client, self.agent.ledger

        def prefill() -> None:
            with contextlib.suppress(Failure):
                client.survey(lambda kind, **event: agent.emit(kind, **event) if kind == "notice" else None)
                if agent.ledger is not ledger:  # the turn itself has begun
                    return
                self.show_status()
                history = agent.session.items(client.identity) if agent.context.fits(agent.session.steps) else []
                client.touch(agent.context.fields, history)

        if not self.warmed and not client.profile.key:
            self.warmed = True
            background(prefill)

    def probe(self, offer_help: bool = False) -> None:
        """Tries the profile in the background. Trouble that shows within a second can be put right with the user."""
        client = self.agent.client
        self.show_status()
        if first_run := offer_help and self.agent.config.is_new:
            self.front.emit("phase", text="asking the server")
        thread = background(lambda: self.guarded(client.probe))
        thread.join(0 if client.profile.key else 30 if first_run else 1)
        if offer_help and sys.stdin.isatty() and not (client.profile.key or thread.is_alive()):
            if client.is_down:
                self.offer_servers()
            elif client.lacks_model and client.models:
                self.offer_models()

    def choose(self, names: list[str], query: str = "") -> str:
        """One of `names`, by search and number; "" if the user chooses none."""
        while True:
            found = [name for name in names if all(word in name.lower() for word in query.lower().split())]
            if query in names or (query and len(found) == 1):
                return query if query in names else found[0]
            numbered = {str(number): name for number, name in enumerate(found[:20], 1)}
            rows = [f"{number:>3}  {name}" for number, name in numbered.items()]
            if len(found) > 20:
                rows.append(f"     … and {len(found) - 20} more")
            self.say("\n".join(rows) or f"No model matches '{brief(query, 40)}'.")
            query = self.front.ask("Which model? Type its number, or words to search; Enter alone picks none:")
            if not query or query in numbered:
                return numbered.get(query, "")

    def offer_models(self) -> None:
        """The choice is saved, unless the model or the server was named from outside the file."""
        agent, config, name = self.agent, self.agent.config, self.agent.client.profile.name
        if model := self.choose(agent.client.models):
            if config.profiles[name].get("llm") == agent.client.profile.model and (config.is_new or not agent.url):
                self.guarded(lambda: self.save(config.source(name), ["models", name, "llm"], model))
            self.switch(name, model)

    def offer_servers(self) -> None:
        while True:
            self.say(SERVER_MENU.format(self.agent.client.profile.model))
            if (choice := self.front.ask("Type a number; Enter alone skips this:")) not in ("2", "3"):
                return self.probe(offer_help=True) if choice == "1" else None
            if choice == "3":
                url = self.front.ask("Its address, such as http://localhost:8080:")
                name, fields = "server", {"url": url if "://" in url else f"http://{url}"}
            else:
                key = "${OPENROUTER_API_KEY}" if os.environ.get("OPENROUTER_API_KEY") else ""
                key = key or self.front.ask("Your OpenRouter key (hidden):", secret=True)
                name, fields = "openrouter", {"url": OPENROUTER_URL, "key": key}
            try:
                if (choice == "3" or fields["key"]) and (model := self.try_server(name, fields)):
                    self.agent.url = ""
                    return self.switch(self.make_default(name, {"llm": model, **fields}))
            except Failure as error:
                self.front.emit("notice", text=str(error).rpartition(f"profile '{name}': ")[2])

    def try_server(self, name: str, fields: Json) -> str:
        """The model that the user picks there. A key must work before it is saved."""
        trial = Config(self.agent.places)
        trial.profiles = {name: {"llm": "none", **fields}}
        client = Client(trial.profile(name, None))
        try:
            client.list_models()
            if (model := self.choose(client.models)) and "key" in fields:
                Client(client.profile._replace(model=model)).touch({}, [])
        except ServerError as error:
            raise Failure(f"{client.root} did not work: {error}") from None
        return model

    def save(self, path: Path, keys: list[str], value: Any) -> None:
        self.agent.config.save(path, keys, value)
        self.agent.config = Config(self.agent.places)

    def make_default(self, name: str, fields: Json) -> str:
        """Saves a profile in the user's folder and makes it active there and here. It replaces no other one."""
        config, places = self.agent.config, self.agent.places
        layers = {places.user_config: config.user.get("models", {})}
        layers[places.project_config] = config.project.get("models", {})

        def free(name: str) -> bool:
            return all(profiles.get(name, fields) | {"llm": ""} == fields | {"llm": ""} for profiles in layers.values())

        name = next(filter(free, itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2)))))
        for path, profiles in layers.items():
            if name in profiles:
                self.save(path, ["models", name, "llm"], fields["llm"])
            elif path == places.user_config:
                self.save(path, ["models", name], fields)
            if path.exists():
                self.save(path, ["active"], name)
        self.say(f"Saved as your default: profile {name} in {places.user_config}")
        return name

    def switch(self, name: str, model: str = "") -> None:
        self.agent.use(name, model)
        self.warmed = False
        self.say(f"Now using {self.agent.client.identity}.")
        self.probe()

    def models(self, argument: str) -> None:
        config, profile = self.agent.config, self.agent.client.profile
        if argument == "--default":
            # The user's folder is trusted, so the file's own url must be too.
            saved = config.profile(profile.name, self.agent.confirm)
            chosen = {} if saved.model == profile.model else {"llm": profile.model}
            self.make_default(profile.name, config.profiles[profile.name] | chosen)
        elif argument:
            self.switch(argument)
            self.save(self.agent.places.project_config, ["active"], argument)
        else:
            width = max(map(len, config.profiles), default=0)
            for name, fields in config.profiles.items():
                mark = "*" if name == profile.name else " "
                url = (name == self.agent.first_profile and self.agent.url) or fields.get("url")
                self.say(f"{mark} {name:{width}}  {fields.get('llm')}  {url}")

    def model(self, query: str) -> None:
        client = self.agent.client
        self.front.emit("phase", text="asking the server")
        try:
            client.list_models()
        except ServerError as error:
            raise Failure(client.advice(error)) from None
        if model := self.choose(client.models, query):
            self.switch(client.profile.name, model)

    def clear(self, _: str) -> None:
        self.agent.clear()
        self.history.clear()
        self.show_status()
        write_whole(self.agent.places.own("history"), b"", 0o600)
        self.say("The conversation and the prompt history are cleared.")

    def cost(self, _: str) -> None:
        totals = self.agent.session.totals
        billed = f"{dollars(totals['cost'])} billed" if totals["cost"] else "the server has reported no cost"
        self.say(f"{totals['input_tokens']:,} tokens in, {totals['output_tokens']:,} out; {billed}.")

    def help(self, _: str) -> None:
        rows = [f"{f'{name} {usage}':28}{purpose}" for name, (_, usage, purpose) in self.commands.items()]
        self.say("\n".join([*rows, KEY_HELP]))

    def exit(self, _: str) -> NoReturn:
        raise EOFError


# ━━ 23 Updates ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# Only --update changes the program, and only to a file whose sum matches and which has shown that it runs.

FROZEN = getattr(sys, "frozen", False)


def binary_name(system: str, machine: str) -> str:
    """A release's asset, from what platform.system() and platform.machine() say."""
    system = {"darwin": "macos"}.get(system.lower(), system.lower())
    machine = {"x86_64": "amd64", "aarch64": "arm64"}.get(machine.lower(), machine.lower())
    return f"codehamr-{system}-{machine}{'.exe' if system == 'windows' else ''}"


def release_file(name: str) -> bytes:
    if not (location := os.environ.get("CODEHAMR_RELEASES_URL") or RELEASES_URL):
        raise Failure("This build has no release location. Update it the way you got it, or set CODEHAMR_RELEASES_URL.")
    try:
        return fetch(f"{location.rstrip('/')}/latest/download/{name}", 30, most=200 * MIB)
    except Failure as error:
        raise Failure(f"The download of {name} from {location} failed: {error}") from None


def newer(version: bytes) -> str:
    """The version, if it comes after this program's."""
    if not (found := re.fullmatch(r"\d{1,9}\.\d{1,9}\.\d{1,9}", version.decode(errors="replace").strip())):
        raise Failure("What the release location serves as VERSION is not a version. Nothing was changed.")
    return found[0] if [*map(int, found[0].split("."))] > [*map(int, VERSION.split("."))] else ""


def announce_update(places: Places, emit: Emit) -> None:
    with contextlib.suppress(Failure, OSError):
        cache = places.users("latest-version")
        if not cache.exists() or time.time() - cache.stat().st_mtime > 86_400:
            write_whole(cache, cache.read_bytes() if cache.exists() else b"", 0o600)  # a failed look counts too
            write_whole(cache, release_file("VERSION")[:100])
        if version := newer(cache.read_bytes()):
            emit("notice", text=f"codehamr {version} is out. Get it with: codehamr --update")


def update() -> str:
    import hashlib
    import platform

    program = resolved(Path(sys.executable if FROZEN else sys.argv[0]))
    if not FROZEN and "_bootstrap" not in sys.modules and __name__ != "__main__":  # shiv's module marks the zipapp
        raise Failure("This copy came from pip, git or a similar tool. Update it with that tool.")
    if not (version := newer(release_file("VERSION"))):
        return f"codehamr {VERSION} stays: the latest release is not newer."
    name = "codehamr.py" if __name__ == "__main__" else "codehamr.pyz"
    name = binary_name(platform.system(), platform.machine()) if FROZEN else name
    sums, data = release_file("SHA256SUMS").decode(errors="replace"), release_file(name)
    if not re.search(rf"(?m)^{hashlib.sha256(data).hexdigest()} [ *]{re.escape(name)}\s*$", sums):
        raise Failure(f"The download of {name} is cut or altered: its SHA-256 sum is wrong. Nothing was changed.")
    trial = program.with_name(f".{os.getpid()}-{program.name}")
    aside = program.with_name(f"{program.name}.{os.getpid()}.old")
    try:
        write_whole(trial, data)
        trial.chmod(stat.S_IMODE(program.stat().st_mode))
        command = [str(trial)] if FROZEN else [sys.executable, str(trial)]
        said = spawn([*command, "--version"], program.parent).communicate()[0]
        if said.split() != [b"codehamr", version.encode()]:
            raise Failure(f"The new {name} does not run here as version {version}. Nothing was changed.")
        if sys.platform == "win32":  # a running program can be renamed, but not replaced
            program.replace(aside)
        trial.replace(program)
    except OSError as error:
        raise Failure(f"Cannot update in {program.parent}: {error.strerror}. Nothing was changed.") from None
    finally:
        if not program.exists():
            aside.replace(program)
        for leftover in (trial, *program.parent.glob(f"{program.name}.*[0-9].old")):
            with contextlib.suppress(OSError):
                leftover.unlink()
    return f"Updated {program} from {VERSION} to {version}."


# ━━ 24 Main ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# Arguments, signals, the headless front end and the exit status.

EXIT_STATUS = {"verified": 0, "unchanged": 0, "error": 1, "unverified": 3, "cancelled": 130}
LATE_IMPORTS = "subprocess traceback getpass urllib.request encodings.idna encodings.utf_8_sig"


class Headless:
    """Stdout holds the final reply alone, or one JSON event a line."""

    def __init__(self, as_json: bool) -> None:
        self.as_json, self.reply, self.delivered = as_json, "", True

    def emit(self, kind: str, **event: Any) -> None:
        if kind in LIVE_EVENTS:
            return
        if kind in ("reply", "rejection"):
            self.reply = event["text"] if kind == "reply" else ""
        if self.as_json:
            self.delivered = put(sys.stdout, hide(json.dumps({"type": kind, **event})) + "\n")
        elif kind == "verdict" and self.reply:
            self.delivered = put(sys.stdout, printable(self.reply.strip().replace("\r\n", "\n")) + "\n")
        if not self.as_json or kind == "notice" or event.get("status") == "error":
            put_lines(sys.stderr, event_lines(kind, event))

    def ask(self, question: str) -> NoReturn:
        raise EOFError


def parse_arguments() -> argparse.Namespace:
    def refuse(problem: str) -> NoReturn:
        if "--json" in sys.argv:
            put(sys.stdout, json.dumps({"type": "verdict", **verdict("error", problem)}) + "\n")
        parser.exit(2, f"codehamr: {printable(problem)}; see codehamr --help\n")

    purpose = 'A terminal coding agent that cannot say "done" without a receipt.'
    parser = argparse.ArgumentParser("codehamr", description=purpose, allow_abbrev=False)
    parser.error = refuse  # type: ignore[method-assign,assignment]
    add, either = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("prompt", nargs="*", metavar="PROMPT", help="the first prompt")
    add("-p", "--print", action="store_true", help="run one turn and exit; piped input is added to the prompt")
    add("--json", action="store_true", help="with -p: print one JSON event a line, the verdict last")
    add("--check", default="", metavar="CMD", help='the command that defines "done"')
    add("--model", metavar="NAME", help="a profile or a model, for this run")
    add("--resume", action="store_true", help="continue this project's most recent session")
    either("--yolo", action="store_true", help="approve everything")
    either("--readonly", action="store_true", help="allow only reading")
    add("--max-steps", type=int, default=300, metavar="N", help="stop a turn after N steps (300)")
    add("--update", action="store_true", help="replace this program with the latest release")
    add("--version", action="version", version=f"codehamr {VERSION}")
    options = parser.parse_args()
    options.prompt = " ".join(options.prompt)
    options.model = options.model or os.environ.get("CODEHAMR_MODEL", "")
    options.yolo |= os.environ.get("CODEHAMR_YOLO") == "1" and not options.readonly
    if options.print and sys.stdin and not sys.stdin.isatty():
        piped = sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1)
        if len(piped) > MAX_PROMPT_BYTES:
            raise Failure(f"The piped input is over the limit of {MAX_PROMPT_BYTES // MIB} MiB. Name a file instead.")
        options.prompt = f"{options.prompt}\n\n{piped.decode('utf-8-sig', 'replace')}".strip("\n")
    if options.json and not options.print:
        refuse("--json needs -p")
    if options.print and not options.prompt.strip():
        refuse("-p needs a prompt, as an argument or piped in")
    if options.max_steps < 1:
        refuse("--max-steps must be at least 1")
    return options


def prepare_process() -> None:
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:  # a closed standard stream must not lend a pipe its number
        pass
    os.close(spare)
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError):
            stream.reconfigure(encoding="utf-8", errors="replace")  # type: ignore[union-attr]
    if FROZEN:  # children get the user's environment, not the bundle's
        library_path = os.environ.pop("LD_LIBRARY_PATH_ORIG", None)
        for name in [name for name in os.environ if name.startswith("_PYI_") or name == "LD_LIBRARY_PATH"]:
            del os.environ[name]
        os.environ.update({} if library_path is None else {"LD_LIBRARY_PATH": library_path})
        if sys.platform == "win32":
            import ctypes

            ctypes.windll.kernel32.SetDllDirectoryW(None)


def handle_signals(interactive: bool, drawing: bool = False) -> None:
    last = 0.0

    def stop(number: int, _: object) -> None:
        nonlocal last
        if interactive and number != signal.SIGINT:
            raise SystemExit(128 + number)
        if not FROZEN or drawing or time.monotonic() > last + 0.1:  # a frozen build gets the terminal's own twice
            last = time.monotonic()
            raise KeyboardInterrupt

    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and (name == "SIGINT" or signal.getsignal(getattr(signal, name)) != signal.SIG_IGN):
            signal.signal(getattr(signal, name), stop)


def start_agent(options: argparse.Namespace, front: Plain | Terminal | Headless) -> Agent:
    try:
        import yaml  # noqa: F401
    except ImportError:
        raise Failure(f"codehamr needs PyYAML. Install it with: {sys.executable} -m pip install PyYAML") from None
    for name in LATE_IMPORTS.split() if FROZEN else ():  # once a binary is replaced, it can import nothing more
        __import__(name)
    return Agent(options, front.emit, front.ask)


def converse(options: argparse.Namespace) -> None:
    front: Plain | Terminal = Plain()
    if os.isatty(0) and os.isatty(1) and os.environ.get("TERM") != "dumb":
        with contextlib.suppress(ImportError):
            front = Terminal()
    handle_signals(interactive=True, drawing=isinstance(front, Terminal))
    with front if isinstance(front, Terminal) else contextlib.nullcontext():
        agent = start_agent(options, front)
        if RELEASES_URL and os.environ.get("CODEHAMR_NO_UPDATE_CHECK") != "1":
            background(lambda: announce_update(agent.places, front.emit))
        with contextlib.suppress(EOFError, KeyboardInterrupt):  # the user quit, or pressed Ctrl+C twice in a row
            Conversation(agent, front).run(options.prompt)
        if agent.session.path and agent.session.steps:
            front.emit("info", text="Continue this session with: codehamr --resume")


def run(headless: Headless) -> int:
    try:
        options = parse_arguments()
        handle_signals(interactive=False)
        if options.update:
            put(sys.stdout, update() + "\n")
        elif options.print:
            return EXIT_STATUS[start_agent(options, headless).turn(options.prompt)["status"]]
        else:
            converse(options)
        return 0
    except KeyboardInterrupt:
        ending = verdict("cancelled")
    except Exception as error:
        expected = isinstance(error, (Failure, OSError))
        ending = verdict("error", cause(error) if expected else f"A bug in codehamr: {error!r}")
    headless.emit("verdict", **ending)
    return EXIT_STATUS[ending["status"]]


def main() -> NoReturn:
    prepare_process()
    status = run(headless := Headless("--json" in sys.argv))
    if not headless.delivered:
        put(sys.stderr, "codehamr: the result could not be written to stdout.\n")
    os._exit(status if headless.delivered else status or 1)  # all is flushed, and no thread is worth waiting for


if __name__ == "__main__":
    main()
