#!/usr/bin/env python3
# /// script
# requires-python = ">=3.9"
# dependencies = ["PyYAML>=5.1"]
# ///
"""codehamr: a terminal coding agent for local models that cannot say "done" without a receipt.

A turn runs from a prompt to its verdict. A step is one model request with its tool calls. The project is the directory
the program was started in. Each section uses only those above it; all that the model can do is in 1 to 12.

     1 Basics                      7 Project files            13 Lines and plain mode
     2 What the model is told      8 Shell                    14 Keys and editor
     3 Configuration and trust     9 Permission               15 Terminal
     4 Responses client           10 Receipts                 16 Conversation
     5 Call repair                11 Context and sessions     17 Updates
     6 File tools                 12 Agent loop               18 Main

Hosts contacted, all through `download`:
    the active profile's URL; by default http://localhost:11434
    https://openrouter.ai, if chosen at the first run
    the release location, by release builds and --update
Files written, all through `write_whole` and `append_line`:
    what the model writes or edits, once approved
    .codehamr/ in the project: config.yaml, .gitignore, history, log.txt, sessions/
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
import functools
import itertools
import json
import os
import queue
import re
import select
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

if TYPE_CHECKING:  # slow imports wait in the functions that need them, so that the first key echoes at once
    import http.client
    import socket
    import ssl
    import subprocess

# ━━ 1 Basics ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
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
    thread = threading.Thread(target=work, daemon=True)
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
        file.write(b"\n" * torn + hide(line).encode(errors="replace") + b"\n")


def json_lines(path: Path) -> Iterator[Any]:
    """A damaged line reads as None and costs no other line."""
    if path.is_file():
        with path.open("rb") as file:
            yield from map(parse_json, file)


def spawn(arguments: list[str], folder: Path, **options: Any) -> subprocess.Popen[bytes]:
    """The child has its own session, no terminal and no input, and nothing it runs opens an editor or a pager."""
    import subprocess

    quiet = dict.fromkeys(("EDITOR", "VISUAL", "GIT_EDITOR", "GIT_SEQUENCE_EDITOR"), "true")
    quiet |= {"PAGER": "cat", "GIT_PAGER": "cat", "GIT_TERMINAL_PROMPT": "0", "PWD": str(folder)}
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, **options}
    return subprocess.Popen(arguments, cwd=folder, env=os.environ | quiet, start_new_session=True, **options)


# ━━ 2 What the model is told ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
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


# ━━ 3 Configuration and trust ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# Reads and edits config.yaml in both folders. What came with a repository gets no key and no connection unasked.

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
VARIABLE = re.compile(r"\$\{(\w+)\}")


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
        self.user_config, self.project_config = self.home / "config.yaml", self.project / ".codehamr" / "config.yaml"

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
        folder = self.project_config.parent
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
    import yaml

    def fail(node: yaml.Node, problem: str) -> NoReturn:
        raise Failure(f"{path}, line {node.start_mark.line + 1}: {problem}")

    def section(node: yaml.MappingNode, shape: Json) -> Json:
        written = [key.value for key, _ in node.value]
        loader.flatten_mapping(node)
        found = {}
        for key, value in node.value:
            name = convert(key, str, "a key")
            if name not in shape and "*" not in shape:
                import difflib

                nearest = difflib.get_close_matches(name.lower(), shape, 1, 0)[0]
                fail(key, f"unknown key '{brief(name, 24)}'; the nearest known one is '{nearest}'")
            if name in found and written.count(name) > 1:
                fail(key, f"'{name}' is given twice")
            if value.value != "" and not value.tag.endswith(":null"):
                found[name] = convert(value, shape.get(name) or shape["*"], name)
        return found

    def convert(node: yaml.Node, shape: Any, name: str) -> Any:
        if shape is dict or isinstance(shape, dict):
            if not isinstance(node, yaml.MappingNode):
                fail(node, f"{name} must be a mapping, with one indented 'key: value' a line")
            return loader.construct_document(node) if shape is dict else section(node, shape)
        if not isinstance(node, yaml.ScalarNode):
            fail(node, f"{name} must be a single value; put it in quotes")
        if shape is int and not re.fullmatch(r"[-+]?\d{1,12}([_,]\d{3}){0,3}", node.value.strip()):
            fail(node, f"{name} must be a whole number, such as 32768")
        if shape is bool and node.value.lower() not in loader.bool_values:
            fail(node, f"{name} must be true or false")
        if shape is int:
            return max(int(node.value.replace(",", "")), 0)
        return loader.bool_values[node.value.lower()] if shape is bool else node.value.strip()

    try:
        loader: Any = yaml.SafeLoader(text)
        top = loader.get_single_node()
        config: Json = convert(top, CONFIG_KEYS, "the file") if top and top.value else {}
        if next(itertools.islice(json.JSONEncoder().iterencode(config), MAX_SETTINGS_BYTES, None), None):
            raise ValueError("its aliases expand to too much text")
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise Failure(f"{path}, line {line}: {error.problem}. Check the indentation and quotes.") from None
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise Failure(f"{path}: {brief(str(error))}") from None
    return config


def with_value(text: str, keys: list[str], value: Any) -> str:
    """The YAML text with one scalar replaced or one entry added, and every other byte as it was."""
    import yaml

    newline = "\r\n" if "\r\n" in text else "\n"
    node, entry = yaml.compose(text, yaml.SafeLoader), None
    while keys and isinstance(node, yaml.MappingNode):
        if not (found := [pair for pair in node.value if pair[0].value == keys[0]]):
            break
        (entry, node), keys = found[-1], keys[1:]
    for key in reversed(keys):
        value = {key: value}
    flow = yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, sort_keys=False, width=MIB)[1:-2]
    if isinstance(node, yaml.ScalarNode) and entry:
        start, end = (
            node.start_mark.index,
            node.start_mark.index + len(text[node.start_mark.index : node.end_mark.index].rstrip()),
        )
        return text[:start] + " " * (start == end) + flow + text[end:]
    if node and getattr(node, "flow_style", False):
        at = node.start_mark.index + 1
        return text[:at] + flow[1:-1] + ", " * bool(node.value) + text[at:]
    block = yaml.safe_dump(value, allow_unicode=True, sort_keys=False, indent=4, width=MIB).splitlines()
    if not entry:
        end = node.end_mark.index if node else len(text)
        return text[:end] + newline * (text[:end][-1:] not in "\n\ufeff") + newline.join([*block, ""]) + text[end:]
    at, indent = text.index("\n", entry.end_mark.index) + 1, " " * node.value[0][0].start_mark.column
    return text[:at] + "".join(indent + line + newline for line in block) + text[at:]


def parse_dotenv(text: str) -> dict[str, str]:
    line = r"""^[ \t\ufeff]*(?:export[ \t]+)?(\w+)[ \t]*=[ \t]*(?:"([^"]*)"|'([^']*)'|(.*))"""
    found = re.findall(line, text.replace("\r\n", "\n").replace("\r", "\n"), re.M)
    return {name: double or single or re.split(r"(?:^|\s)#", bare)[0].strip() for name, double, single, bare in found}


def parse_duration(text: str) -> float:
    """Seconds, from a number or from Go's notation; 0 if it is neither."""
    units = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
    part = rf"(\d{{1,12}}(?:\.\d*)?|\.\d+)({'|'.join(units)})"
    text = text.strip() + "s" * bool(re.fullmatch(r"\s*[\d.]+\s*", text))
    valid = re.fullmatch(f"(?:{part})+", text)
    return sum(float(number) * units[unit] for number, unit in re.findall(part, text)) if valid else 0


def number_from_environment(name: str, parse: Callable[[str], float], example: str) -> float:
    """0 if the variable is not set."""
    text = os.environ.get(name, "").strip()
    with contextlib.suppress(ValueError):
        if not text or parse(text) > 0:
            return text and parse(text) or 0
    raise Failure(f"{name} is '{brief(text, 40)}'. Give a positive value, such as {example}.")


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
        if not any(map(os.path.lexists, paths)):
            self.project = parse_config(FIRST_CONFIG, places.project_config)
            with contextlib.suppress(OSError):  # the session says so when it cannot be saved either
                write_whole(places.own("config.yaml"), FIRST_CONFIG.encode(), 0o600)
        self.profiles: dict[str, Json] = self.user.get("models", {}) | self.project.get("models", {})
        settings = self.user | self.project
        self.active: str = settings.get("active") or next(iter(self.profiles), "local")
        self.check: str = settings.get("check", "")
        self.logging: bool = settings.get("logging", False)
        for fields in self.profiles.values():
            self.keep_secret(VARIABLE.sub(lambda match: os.environ.get(match[1], ""), fields.get("key", "")))

    @staticmethod
    def keep_secret(key: str) -> None:
        if len(key) >= 12:  # shorter ones are stand-ins such as "ollama", and ordinary words
            SECRETS.add(key)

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
        fields = self.profiles[name] | {key: value for key, value in (("llm", model), ("url", url)) if value}
        where = f"{self.source(name)}, profile '{name}'"
        if missing := [key for key in ("llm", "url") if key not in fields]:
            raise Failure(f"{where}: '{missing[0]}' is missing.")
        base = self.expand(fields["url"]).rstrip("/")
        try:
            if not re.fullmatch(r"https?://[^\s/@?#]+(/[!-~]*)?", base) or not origin(base)[1]:
                raise ValueError
        except ValueError:
            raise Failure(f"{'CODEHAMR_URL' if url else where}: the url must look like http://host:port") from None
        variables = VARIABLE.findall(" ".join(fields.get(key, "") for key in ("llm", "url", "key")))
        cloned = self.source(name) == self.places.project_config and (variables or not (url or on_this_machine(base)))
        if confirm and (cloned or any(not os.environ.get(found) for found in VARIABLE.findall(fields["url"]))):
            self.require_trust({"url": fields["url"], "host": urlsplit(base).netloc, "variables": variables}, confirm)
        key = self.expand(fields.get("key", ""))
        if not re.fullmatch(r"[ -~]*", key):
            raise Failure(f"{where}: the key holds a line break or another character that no key has. Copy it again.")
        self.keep_secret(key)
        most = int(number_from_environment("CODEHAMR_MAX_TOKENS", int, "8192")) or fields.get("max_tokens", 0)
        window, base = fields.get("context_size") or DEFAULT_WINDOW, base.removesuffix("/v1") + "/v1"
        return Profile(name, self.expand(fields["llm"]), base, key, window, most, fields.get("extra", {}))

    def require_trust(self, grant: Json, confirm: Ask) -> None:
        if grant in json_lines(self.places.home / "trusted"):
            return
        sent = " and ".join(["your prompts and code", *(f"${{{name}}}" for name in grant["variables"])])
        host = "" if grant["host"] in grant["url"] else f" ({grant['host']})"
        wish = f"This project's settings would send {sent} to {grant['url']}{host}."
        try:
            answer = confirm(f"{wish} Allow that from now on? [y]es, [n]o")
        except EOFError:
            answer = ""
        if answer.lower() not in ("y", "yes"):
            raise Failure(f"{wish}\nConfirm that once in an interactive session, or pass --yolo.")
        append_line(self.places.users("trusted"), json.dumps(grant))

    def save(self, path: Path, keys: list[str], value: Any) -> None:
        """Nothing is written unless the new text reads back as the old settings with this one change."""
        text = self.places.read(path)
        wanted = place = json.loads(json.dumps(parse_config(text, path)))
        for key in keys[:-1]:
            place = place.setdefault(key, {})
        place[keys[-1]] = value
        text = with_value(text, keys, value)
        if json.loads(json.dumps(parse_config(text, path))) != wanted:
            raise Failure(f"{path}: {'.'.join(keys)} cannot be changed by itself. Edit the file by hand.")
        target = self.places.users(path.name) if path == self.places.user_config else self.places.own(path.name)
        if pick(str, value, "key") and target.exists():
            target.chmod(0o600)
        write_whole(target, text.encode(), 0o600)


def session_instructions(places: Places, check: str, emit: Emit) -> str:
    system = {"darwin": "macOS", "win32": "Windows"}.get(sys.platform, sys.platform.capitalize())
    parts = [SYSTEM_PROMPT, f"Directory: {places.project} ({system}, {time.strftime('%Y-%m-%d')})"]
    if check:
        parts.append(f"No receipt is needed here: when you finish, the program runs `{check}`, which must pass.")
    for folder in dict.fromkeys((places.home, places.root, places.project)):
        try:
            if rules := places.read(folder / "AGENTS.md").lstrip("\ufeff").replace("\r\n", "\n").strip():
                parts.append(f"\n{folder / 'AGENTS.md'}:\n{rules}")
        except (Failure, OSError) as error:
            emit("notice", text=cause(error))
    return "\n".join(parts)


# ━━ 4 Responses client ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# The only code that opens a connection. A response is returned whole or not at all, so nothing half-sent can run.

CA_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt /etc/ssl/ca-bundle.pem /etc/ssl/cert.pem"
)
OVERFLOW = r"(?i)exceed\w*.{0,30}(context|max_model_len)|context.length|maximum context|prompt is too long|>= n_ctx"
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


class ServerError(Failure):
    """`status` is HTTP's; 0 means that no connection was made, and 502 stands for a broken one."""

    def __init__(self, status: int, body: str, wait: float | None = None) -> None:
        found = parse_json(body)
        error = pick(dict, found, "response", "error") or pick(dict, found, "error") or found
        said = pick(str, error, "message") or pick(str, error, "error") or body
        super().__init__(brief(f"{said} {pick(str, error, 'metadata', 'raw')}", 400))
        self.status, self.body, self.wait = status or pick(int, error, "code"), body, wait


class Overflow(Failure):
    def __init__(self, said: str, window: int) -> None:
        super().__init__(said)
        self.window = window


class Silence(ServerError):
    pass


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
                if request.type == "https":
                    options["context"] = tls_context()
                kind = http.client.HTTPSConnection if request.type == "https" else http.client.HTTPConnection
                connection = kind(host, **options)
                connection.response_class = Response
                return connection

            return self.do_open(connect, request)  # type: ignore[arg-type]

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
                raise ServerError(response.status, response.read(MIB).decode(errors="replace"), wait and float(wait[0]))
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
            pieces.put(error if isinstance(error, ServerError) else ServerError(502 if sockets else 0, reason))

    background(pump)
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
        for sock in sockets:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(sock, socket.SHUT_RDWR)


def fetch(url: str, seconds: float, body: Json | None = None, key: str = "", most: int = MAX_EVENT_BYTES) -> bytes:
    data = bytearray()
    for piece in download(url, lambda: seconds, body, key):
        data += piece
        if len(data) > most:
            raise ServerError(502, f"it sent more than {most // MIB} MiB")
    return bytes(data)


def stream_events(pieces: Iterable[bytes]) -> Iterator[Json]:
    """The JSON objects on a stream's `data:` lines, wherever the pieces were cut."""
    pending = bytearray()
    for piece in itertools.chain(pieces, [b"\n"]):
        pending += piece
        if len(pending) > MAX_EVENT_BYTES:
            raise Failure(f"The server sent a stream event larger than {MAX_EVENT_BYTES // MIB} MiB.")
        if b"\n" in piece:
            whole, _, pending = pending.rpartition(b"\n")
            for line in whole.decode(errors="replace").split("\n"):
                if line.startswith("data:") and isinstance(event := parse_json(line[5:]), dict):
                    yield event


class Reply:
    """One response, put together from its events."""

    def __init__(self) -> None:
        self.deltas: list[str] = []
        self.items: list[Json] = []
        self.usage: Json = {}
        self.cut = False
        self.began = 0.0  # when the first event came

    def read(self, events: Iterable[Json], most_characters: int, emit: Emit) -> None:
        length = 0
        for event in events:
            kind = pick(str, event, "type")
            self.began = self.began or time.monotonic()
            if kind in DELTAS:
                delta = pick(str, event, "delta")
                emit(DELTAS[kind], text=delta)
                if DELTAS[kind] == "text":
                    self.deltas.append(delta)
                if (length := length + len(delta)) > most_characters:  # a server that ignores the cap
                    self.cut, self.items = True, []
                    return
            elif kind == "response.output_item.added" and (name := pick(str, event, "item", "name")):
                emit("phase", text="writing a command" if name == "bash" else f"writing a call to {name}")
            elif kind == "response.output_item.done":
                self.items.append(pick(dict, event, "item"))
            elif (
                event.get("error")
                or kind.endswith(("error", ".failed"))
                or pick(str, event, "response", "status") == "failed"
            ):
                code = pick(int, event, "error", "code") or pick(int, event, "response", "error", "code")
                raise ServerError(code or 500, json.dumps(event))
            elif kind in ENDINGS:
                self.finish(pick(dict, event, "response"), emit)
                self.cut = "incomplete" in (kind.partition(".")[2], pick(str, event, "response", "status"))
                return
        raise ServerError(502, "the stream ended before the response did")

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
        self.is_ollama = self.surveyed = self.answered = self.lacks_model = False
        self.takes_reasoning = True

    def page(self, path: str, body: Json | None = None) -> Any:
        """A JSON page that this kind of server may not have."""
        try:
            return parse_json(fetch(self.root + path, self.patience if body else 10, body, self.profile.key))
        except Failure:
            return None

    def list_models(self) -> list[Json]:
        listed = pick(list, parse_json(fetch(f"{self.profile.url}/models", 10, key=self.profile.key)), "data")
        self.models = [name for entry in listed if (name := pick(str, entry, "id"))]
        self.lacks_model = not self.mine(listed, "id")
        return listed

    def is_mine(self, name: str) -> bool:
        return name.lower() in (self.profile.model.lower(), f"{self.profile.model}:latest".lower())

    def mine(self, entries: list[Any], key: str) -> Json:
        return next((entry for entry in entries if self.is_mine(pick(str, entry, key))), {})

    def survey(self, emit: Emit) -> None:
        """Learns the window that is really served. Ollama is asked every turn, since it unloads and may restart."""
        if self.surveyed and not self.is_ollama:
            return
        listed: list[Json] = []
        with contextlib.suppress(Failure):
            listed = [] if self.is_ollama else self.list_models()
        entry = self.mine(listed, "id") or (listed[0] if len(listed) == 1 else {})
        paths = [("meta", "n_ctx"), ("max_model_len",), ("top_provider", "context_length"), ("context_length",)]
        served = next(filter(None, (pick(int, entry, *path) for path in paths)), 0) or self.ollama_window(emit)
        if not served and not self.is_ollama:
            studio = self.mine(pick(list, self.page("/api/v1/models"), "models"), "key")
            served = pick(int, next(iter(pick(list, studio, "loaded_instances")), {}), "config", "context_length")
            served = served or pick(int, self.page("/props"), "default_generation_settings", "n_ctx")
        if served > 0 and served != self.served:
            self.served, self.window = served, min(served, self.profile.window)
            if served < min(16_384, self.profile.window):
                emit("notice", text=f"The server gives this model a window of only {served:,} tokens. {RAISE_WINDOW}")
        self.surveyed = bool(served) or self.answered

    def ollama_window(self, emit: Emit) -> int:
        running = self.page("/api/ps")
        self.is_ollama = "models" in pick(dict, running)
        if self.is_ollama and not self.mine(pick(list, running, "models"), "name"):
            emit("phase", text="loading the model")
            self.load()
            running = self.page("/api/ps")
        return pick(int, self.mine(pick(list, running, "models"), "name"), "context_length")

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

    def request(self, fields: Json, items: list[Json], most_tokens: int) -> Json:
        body = {"model": self.profile.model, "store": False, **fields}
        if "openrouter" in self.profile.name + self.profile.url:
            body["cache_control"] = {"type": "ephemeral"}
        else:
            body.pop("session_id", None)
        return {**body, "max_output_tokens": most_tokens, **self.profile.extra, "input": items, "stream": True}

    def touch(self, fields: Json, items: list[Json]) -> None:
        """The smallest request, dropped at its first output: it proves a key, or fills the server's prompt cache."""
        body = self.request(fields, [*items, message("user", "hi")], 16) | {"max_output_tokens": 16}
        pieces = download(f"{self.profile.url}/responses", lambda: self.patience, body, self.profile.key)
        with contextlib.suppress(Overflow):
            Reply().read(stream_events(pieces), 0, lambda *_, **__: None)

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
        reply.cut |= reply.tokens("output") >= (pick(int, body, "max_output_tokens") or MAX_REPLY_TOKENS)
        reply.cut |= 0 < self.served <= reply.tokens("input") + reply.tokens("output")
        return reply

    def complete(self, fields: Json, items: list[Json], most_tokens: int, emit: Emit) -> Reply:
        pauses, began = list(RETRY_SECONDS), time.monotonic()
        plain = [item for item in items if item.get("type") != "reasoning"]
        reasoning = self.takes_reasoning
        while True:
            try:
                reply = self.attempt(self.request(fields, items if reasoning else plain, most_tokens), emit)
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
        elif "does not support tools" in said:
            cure = "Choose a model that can call tools."
        elif error.status in (404, 405, 501):
            cure = (
                f"Check the url. A server with only /chat/completions needs an update to serve {profile.url}/responses."
            )
        else:
            cure = "Look at the server's log, then try again."
        return f"The server answered {error.status}: {said}.\n{cure}"


# ━━ 5 Call repair ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# Pure. Turns whatever the model sent into calls that fit the schemas, or into a short error for it.

ALIASES = {
    "command": "cmd|script",
    "path": "file|file(path|name)",
    "content": "contents|text|filetext",
    "old_string": "old(str|string|text)?|search",
    "new_string": "new(str|string|text)?|replace(ment)?",
    "offset": "start(line)?",
}
MEANINGFUL_STRAYS = ("append", "cwd", "workdir")  # ignoring one of these would do something else than was meant
LEAKED_CALL = r"(?<!`)(?:<\|?tool_call|<function[=_]|\[TOOL_(?:CALLS|REQUEST)\]|<｜tool▁)[^`]{0,80}?(?:bash|\w+_file)\b"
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
        if (
            key in required
            and values
            and type(values[0]) in (str, int, float)
            and values.count(values[0]) == len(values)
        ):
            arguments[key] = str(values[0])
        elif (
            values and (number := re.fullmatch(r"\s*(-?\d{1,15})(\.\d*)?s?\s*", str(values[0]))) and key not in required
        ):
            arguments[key] = int(number[1])
        elif key in required or any(values):
            raise usage
    if any(given.get(key) not in (None, False, "", ".") for key in MEANINGFUL_STRAYS):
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
        if head := re.compile(r"<function=(\w+)>").match(text, at):
            if (end := text.find("</function>", at)) < 0:
                return []
            fields = (field.partition(">") for field in text[head.end() : end].split("<parameter=")[1:])
            values = {key: value.rstrip().removesuffix("</parameter>") for key, _, value in fields}
            arguments = {key: value.removeprefix("\n").removesuffix("\n") for key, value in values.items()}
            found, at = [{"name": head[1], "arguments": arguments}], end + len("</function>")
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


def split_printed_calls(text: str) -> tuple[str, list[Json]]:
    """Takes calls off the end of a reply. One in a code fence or followed by more words is only quoted."""
    starts = re.finditer(r"(?<!`)<tool_call>|^<function=|^\[?\{(?=\s*\"(?:name|arguments)\")", text, re.M)
    for start in itertools.islice(starts, 50):
        before = text[: start.start()]
        if before.count("```") % 2 == 0 and (calls := printed_calls(text[start.start() :])):
            return before.rstrip(), calls
    return text, []


def without_repetition(text: str) -> str:
    """Cuts a reply that ran in circles where its last words first stood."""
    ending = text[-60:]
    return text[: text.find(ending) + len(ending)] if text.count(ending) > 4 else text


# ━━ 6 File tools ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# Reads files and works out their new text; the agent writes it once approved. Tolerant in finding, exact in writing.

LOOKALIKES = str.maketrans("‘’“”–—‑\xa0", "''\"\"--- ")
LINE_NUMBER = r"(?m)^ *\d+(?:\t|→|[:|] ?|$)"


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
        lines = iter(sorted(entry.name + "/" * os.path.isdir(entry) for entry in os.scandir(file))[first - 1 :])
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


def only_place(text: str, piece: str, lines_before: int = 1) -> int:
    """Where `piece` is in `text`, or -1. Two places are an error."""
    first = text.find(piece)
    if first >= 0 and (second := text.find(piece, first + 1)) >= 0:
        lines = " and ".join(str(text.count("\n", 0, at) + lines_before) for at in (first, second))
        raise Failure(f"old_string matches more than once (lines {lines}). Include more of the lines around it.")
    return first


def indent_of(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]


def reindenter(quoted: list[str], actual: list[str]) -> Callable[[str], str]:
    """Learns from the matched lines how the model's indentation maps to the file's."""
    known = {indent_of(said): indent_of(real) for said, real in zip(quoted, actual) if said.strip()}
    widths = sorted((len(said.expandtabs(4)), len(real.expandtabs(4))) for said, real in known.items())
    (low, real_low), (high, real_high) = widths[0], widths[-1]
    scale = (real_high - real_low) / (high - low) if high > low and real_high > real_low else 1

    def reindent(line: str) -> str:
        indent = indent_of(line)
        width = max(round(real_low + (len(indent.expandtabs(4)) - low) * scale), 0)
        tabs = "\t" in ("".join(known.values()) or indent)
        guess = "\t" * (width // 4) + " " * (width % 4) if tabs else " " * width
        return known.get(indent, guess) + line[len(indent) :] if line.strip() else line

    return reindent


def replace_lines(text: str, old: str, new: str) -> str | None:
    """Matches whole lines, blind to indentation, trailing space and lookalike punctuation."""
    import difflib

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
    reindent, ending = reindenter(quoted, actual), with_endings_of(text, "\n")[:-1]
    for change, start, end, new_start, new_end in difflib.SequenceMatcher(None, quoted, wanted).get_opcodes():
        fresh = [reindent(line) + ending for line in wanted[new_start:new_end]]
        result += actual[start:end] if change == "equal" else fresh
    if result and first + len(quoted) == len(lines):  # the file has no final line break
        result = [line.removesuffix("\r") + ending for line in result[:-1]] + [result[-1].removesuffix("\r")]
    return "\n".join(lines[:first] + result + lines[first + len(quoted) :])


def replace_piece(text: str, old: str, new: str, table: dict[int, int]) -> str | None:
    old = with_endings_of(text, old)
    at = only_place(text.translate(table) if table else text, old.translate(table))
    if at < 0:
        return None
    lead = text[text.rfind("\n", 0, at) + 1 : at]
    if lead.isspace() and old[0] in " \t" and (shifted := replace_lines(text, old.replace("\r\n", "\n"), new)):
        return shifted  # the match began inside a deeper indentation
    return text[:at] + with_endings_of(text, new) + text[at + len(old) :]


def nearest_lines(text: str, old: str) -> str:
    import difflib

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


def edited(text: str, old: str, new: str) -> str:
    if not old and text:
        raise Failure("old_string is empty. Quote the text to replace, or use write_file.")
    old, new = (part.replace("\r\n", "\n").removeprefix("\ufeff") for part in (old, new))
    versions = [(old, new)]
    if all(re.match(LINE_NUMBER, line) for line in old.rstrip("\n").split("\n")):
        versions.append((re.sub(LINE_NUMBER, "", old), re.sub(LINE_NUMBER, "", new)))
    ways = (
        functools.partial(replace_piece, table={}),
        replace_lines,
        functools.partial(replace_piece, table=LOOKALIKES),
    )
    for (quoted, wanted), way in itertools.product(versions, ways):
        if (result := way(text, quoted, wanted)) == text:
            raise Failure("That edit would change nothing.")
        if result is not None:
            return result
    raise Failure(f"old_string is not in the file. The nearest lines are:\n{nearest_lines(text, old)}")


def planned_text(before: str | None, arguments: Json) -> str:
    """What a write or an edit makes of a file. Its byte order mark and line endings stay."""
    mark, text = ("\ufeff", before[1:]) if before and before[0] == "\ufeff" else ("", before or "")
    if "content" in arguments:
        after = with_endings_of(text, arguments["content"].removeprefix(mark))
    elif before is None and arguments["old_string"]:
        raise Failure("There is no such file. Check the path, or create it with write_file.")
    else:
        after = edited(text, arguments["old_string"], arguments["new_string"])
    if after.count(HIDDEN) > text.count(HIDDEN):
        raise Failure(f"{HIDDEN} stands for a secret. Use edit_file on the other lines and leave that one alone.")
    return mark + after


def numbered_diff(before: str, after: str) -> list[str]:
    """Rows of sign, line number and text. Only the part that differs is compared, and bluntly if it is huge."""
    import difflib

    old, new = (text.removesuffix("\n").split("\n") if text else [] for text in (before, after))
    start = max(len(os.path.commonprefix([old, new])) - 2, 0)
    same_end = max(len(os.path.commonprefix([old[start:][::-1], new[start:][::-1]])) - 2, 0)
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


# ━━ 7 Project files ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# Notices which project files changed, and who was acting at the time. It only reads.

CACHES = (
    *(".git", ".codehamr", ".cache", ".venv", "venv", ".tox", ".nox", "__pycache__", ".pytest_cache", ".mypy_cache"),
    *(".ruff_cache", ".hypothesis", "node_modules", ".next", ".gradle", "target", ".DS_Store", ".coverage"),
    *("*.pyc", "*.egg-info", "*.swp", "*.codehamr-tmp"),
)
CACHE_NAME = re.compile("|".join(re.escape(name).replace(r"\*", ".*") for name in CACHES))
TEST_PATH = re.compile(r"(^|/)(tests?/|__tests__/|specs?/|test_|conftest\.|tests?\.\w+$)|[._-](test|spec)\.[^/]*$")
DIGESTS_PER_LOOK = 2000  # so many files are compared by content, the rest by size and time


def git(folder: Path, *arguments: str) -> bytes | None:
    """None if git is missing or says no. A repository's own settings cannot make it run anything."""
    with contextlib.suppress(OSError), spawn(["git", "-c", "core.fsmonitor=", *arguments], folder) as process:
        output = process.communicate()[0]
        return None if process.returncode else output
    return None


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


class Watcher:
    """Each `look` charges what changed since the last one to an actor: "user", "tool" or "check"."""

    def __init__(self, places: Places) -> None:
        self.places = places
        self.stamps: dict[str, int] = {}
        self.digests: dict[str, int] = {}
        self.young: set[str] = set()  # so new that another write could leave the stamp as it is
        self.byproducts: set[str] = set()  # files that a check created
        self.begin_turn()

    def begin_turn(self) -> None:
        self.original: dict[str, int | None] = {}  # the digest of each file before the turn's tools first changed it
        self.journal: list[str] = []  # every change, by anyone; its length serves as a clock

    @functools.cached_property
    def root(self) -> Path:
        root, project = self.places.root, self.places.project
        return root if root == project or git(project, "check-ignore", "-q", ".") is None else project

    def name_of(self, file: Path) -> str | None:
        """None unless this is a project file, or would be one."""
        if not file.is_relative_to(self.root):
            return None
        name = file.relative_to(self.root).as_posix()
        if name not in self.stamps and git(self.root, "check-ignore", "-q", "--", name) is not None:
            return None
        cached = any(map(CACHE_NAME.fullmatch, name.split("/"))) and name not in self.stamps
        return None if cached and not git(self.root, "ls-files", "--", name) else name

    def names(self, folder: Path) -> Iterable[str]:
        excludes = [f"--exclude={name}" for name in CACHES]
        listed = (
            git(folder, "ls-files", "-coz", "--exclude-standard", *excludes)
            if os.path.exists(folder / ".git")
            else None
        )
        return walk(folder) if listed is None else os.fsdecode(listed).split("\0")[:-1]

    def scan(self, names: Iterable[str], prefix: str = "") -> dict[str, int]:
        stamps, base = {}, os.path.join(self.root, prefix)
        for name in names:
            try:
                info = os.lstat(base + name)
            except OSError:
                continue
            if not stat.S_ISDIR(info.st_mode):
                stamps[prefix + name] = (info.st_ctime_ns << 64) + info.st_mtime_ns * 31 + info.st_size + info.st_ino
            elif os.path.exists(f"{base}{name}/.git"):  # a submodule
                stamps |= self.scan(self.names(Path(base + name)), f"{prefix}{name.rstrip('/')}/")
        return stamps

    def digest(self, name: str, stamp: int) -> int:
        with contextlib.suppress(OSError):
            info = os.lstat(path := os.path.join(self.root, name))
            if stat.S_ISREG(info.st_mode) and info.st_size <= MIB:
                with open(path, "rb") as file:
                    return hash((file.read(), info.st_mode))
        return stamp

    def look(self, actor: str, only: str | None = None) -> None:
        old, recent = self.stamps, (time.time_ns() - 2 * 10**9) << 64
        new = self.scan([only] if only else self.names(self.root))
        suspects = [name for name, stamp in new.items() if old.get(name) != stamp]
        suspects += [name for name in ([only] if only else self.young) if name in new and old.get(name) == new[name]]
        self.young -= {only} if only else set(self.young)
        for count, name in enumerate(suspects):
            if count < DIGESTS_PER_LOOK:
                self.settle(actor, name, self.digest(name, new[name]))
                self.young.update([name] if new[name] > recent else [])
            elif old.get(name) != new[name]:
                self.settle(actor, name, new[name])
        for name in [name for name in ([only] if only else old) if name not in new]:
            self.settle(actor, name, None)
        self.stamps = old | new if only else new

    @contextlib.contextmanager
    def writing(self, name: str | None) -> Iterator[None]:
        if name:
            self.look("user", name)
        try:
            yield
        finally:
            if name:
                self.look("tool", name)

    def settle(self, actor: str, name: str, digest: int | None) -> None:
        before = self.digests.get(name)
        if digest == before:
            return
        if digest is None:
            del self.digests[name], self.stamps[name]
        else:
            self.digests[name] = digest
        if actor == "check" and before is None and name not in self.original:
            self.byproducts.add(name)
        elif name not in self.byproducts or (actor == "tool" and digest is not None):
            self.byproducts.discard(name)
            self.journal.append(name)
            if actor != "user":
                self.original.setdefault(name, before)

    def changed(self) -> list[str]:
        return sorted(name for name, digest in self.original.items() if self.digests.get(name) != digest)

    def shown(self, names: Iterable[str]) -> list[str]:
        return [os.path.relpath(self.root / name, self.places.project).replace(os.sep, "/") for name in names]


# ━━ 8 Shell ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# Runs an approved command line, and records each simple command in it: its kind, how it ended, what had changed before.

# A command is a "look" (it writes nothing), a "change" (it may, and proves nothing) or a "check" (anything else).
LOOKS = re.compile(
    r"echo|printf|cat|ls|tree|head|tail|less|more|[ef]?grep|rg|ag|wc|pwd|cd|pushd|popd|true|false|:|test|\[\[?|stat|file"
    r"|du|df|which|whereis|type|hash|whoami|id|uname|hostname|date|printenv|export|unset|set|shopt|local|declare|read"
    r"|readonly|alias|umask|ulimit|exit|return|break|continue|shift|let|sleep|wait|jobs|disown|p?kill|killall|ps|pgrep"
    r"|lsof|ss|netstat|free|nproc|seq|yes|expr|bc|cut|tr|uniq|nl|tac|rev|paste|column|fold|od|xxd|hexdump|strings|base64"
    r"|diff|cmp|comm|jq|basename|dirname|realpath|readlink|\w+sum|man|clear|for|case|select|eval|mapfile|bat|cowsay"
)
CHANGES = re.compile(
    r"cp|mv|rm|rmdir|mkdir|mktemp|touch|ln|ch(mod|own|grp)|tee|dd|truncate|patch|ed|ex|vim?|nano|install|rsync|tar|wget"
    r"|(un|g|gun)?zip|dos2unix|unix2dos|rename|trap|source|\.|apt(-get)?|dpkg|dnf|yum|apk|pacman|brew|pipx?[\d.]*|nvm"
    r"|pyenv|rustup|virtualenv|venv|ensurepip|deactivate|gh|xargs"
)
WRITES_IF = {
    "sed": r"\s(-\w*i|--in-place)|[\s/']w ",
    "awk": r"inplace|system",
    "sort": r"\s(-\w*o|--output)",
    "find": r"\s-(delete|exec|ok|fprint)",
    "git": r"^git (?!(--no-pager )?(status|diff|log|show|grep|blame|ls-files|rev-parse)\b)",
}
WRAPPERS = (
    r"(?:(?:env|time|timeout|nice|nohup|setsid|sudo|command|builtin|exec|stdbuf|npx|xargs|(?:uv|poetry|pipenv) run"
)
WRAPPERS += (
    r"|(?:\S*/)?python[\d.]* (?:-[A-Za-z] )*?-m)(?: (?:-\S*|\d\S*|KILL|{}))*(?: |$)|[A-Za-z_]\w*\+?=\S*(?: |$))*"
)
HOUSEKEEPING = re.compile(
    r"(npm|pnpm|yarn|bun|uv|poetry|pipenv|cargo|go|gem|bundle|composer|conda|mamba|micromamba|dotnet)( -\S+)* "
    r"(i|ci|(un)?install|add|remove|update|upgrade|sync|lock|init|new|create|get|fetch|restore|mod|pip|venv|env|activate"
    r"|list|ls|show|info|view|tree|version|help|clean|config)( |$)|yarn$|(npm|yarn|pnpm) run$|make (clean|install|help|-n)\b"
    r"|(black|isort|gofmt|rustfmt|prettier|clang-format|autopep8|(ruff|cargo|go) (format|fmt))\b(?!.* --check)"
    r"|.* --(version|help|collect-only|co|dry-run|list|listTests|no-run)( |$)|(?!.*test)\S+ -([vVh]|version)$"
    r"|(perl|ruby) -\w*[pni]\w* "
)
IDLE_WORDS = re.compile(
    r"print\w*|console|log|puts|say|echo|import|from|as|with|for|in|if|else|is|not|and|pass|assert|True|true|None|const"
    r"|let|var|sys|os|time|json|re|process|stdout|stderr|exit|version\w*|executable|open|read\w*|write\w*|close|Path"
    r"|pathlib|fs|replace|sub|str|len|repr|range|join|format|strip|split\w*|sleep|listdir|getcwd|path|exists|[a-z]"
)
TOKEN = r"""(?P<redirect>\d*[<>]&[\d-]+)|(?P<file>(?:\d*|&)[<>]+[|-]? *)?(?P<word>(?:[^\s'"\\;&|()<>]|\\.|'[^']*'"""
TOKEN += r"""|"(?:[^"\\]|\\.)*")+)|(?P<operator>&&|[;&|()\n])"""
REDIRECTS_TO_FILE = r">(?!\s*(&[\d-]|/dev/null))"
PIPE = r"(?<![|>])\|(?!\|)"
SUBSTITUTION = r"[$<>]\(|`"
HEADER = r"(?:for|case|select|eval) "
ESCAPE_SEQUENCE = r"\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]P^_][^\x07\x1b\n]*(?:\x07|\x1b\\)?|[ -/]*[0-~])"
MAX_REPORTS, MAX_LOOKS = 20_000, 16  # for one call; a long loop must not crawl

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
    return re.sub(r"""(?s)'([^']*)'|"((?:[^"\\]|\\.)*)"|\\(.)""", lambda part: part[part.lastindex or 0], word)


def script_kind(code: str) -> str:
    """An inline script is a check if it uses any name beyond those of printing, reading and writing."""
    bare = re.sub(r"""(?s)'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|#[^\n]*""", "", code.replace("require('fs')", "fs"))
    names = set(re.findall(r"\b[A-Za-z_]\w*", bare)) - set(re.findall(r"\b(\w+) *=[^=]", bare))
    edits = re.search(r"""write_text|writeFile|open\([^)]*['"][wax]b?['"]""", code) and "assert" not in bare
    return "change" if edits or all(map(IDLE_WORDS.fullmatch, names)) else "check"


def line_kind(line: str, depth: int = 0) -> str:
    """For a line that the tracer cannot see into. It is "opaque" if a check in it could fail unseen."""
    commands, plain = simple_commands(line)
    keywords = r"^((if|then|else|elif|fi|while|until|do|done|esac|[{}!])( |$))*"
    kinds = {command_kind(re.sub(keywords, "", " ".join(words)), depth + 1) for words in commands}
    if "opaque" in kinds or "check" in kinds:
        return "check" if plain and "opaque" not in kinds else "opaque"
    return "change"


def command_kind(text: str, depth: int = 0) -> str:
    document = re.search(r"(?s)(?<!<)<<-? *['\"]?(\w+)[^\n]*\n(.*?)(?:\n\s*\1\s*)?$", text)
    head, script = (text[: document.start(2)], document[2]) if document else (text, "")
    for _ in range(4):  # substitutions report for themselves
        head = re.sub(r"[$<>]\([^()]*\)|\$\(\([^()]*\)\)|`[^`]*`", "_", head)
    commands = simple_commands(head)[0]
    words = [unquoted(word) for word in commands[0]] if commands and not head.startswith("((") else []
    joined = re.sub(r"^/(usr|bin|sbin|opt)/(\S*/)?", "", " ".join(re.sub(r"\s", "_", word) for word in words))
    line = re.sub(f"^{WRAPPERS}", "", joined)
    words = words[len(words) - len(line.split()) :] if line and not joined.startswith("command -") else [":"]
    program, line = words[0].rpartition("/")[2], re.sub(r"^\S*/", "", line)
    own = words[0] != program and not re.match(r"/(usr|bin|sbin|opt)/|.*/bin/", words[0])  # ./test is not test
    option = next(
        (n for n, word in enumerate(words[:-1]) if re.fullmatch(r"-[A-Za-z]*[ceEpr]|--eval|eval", word)), None
    )
    named = any(not word.startswith("-") for word in words[1:]) or re.search(r"^xargs | < ", head)
    inline = None if named else script
    if re.fullmatch(r"(ba|da|z|k)?sh", program) and depth < 5:
        given = next((word for flag, word in zip(words, words[1:]) if re.fullmatch(r"-\w*c\w*", flag)), inline)
        return "check" if given is None else line_kind(given, depth)
    if not own and (LOOKS.fullmatch(program) or (program in WRITES_IF and not re.search(WRITES_IF[program], line))):
        return "change" if re.search(REDIRECTS_TO_FILE, text) else "look"
    if (not own and (CHANGES.fullmatch(program) or program in WRITES_IF)) or HOUSEKEEPING.match(line):
        return "look" if re.fullmatch(r"(source|\.) \S*/activate", " ".join(words)) else "change"
    if re.fullmatch(r"python[\d.]*|node|bun|deno|perl|ruby|php", program):
        if option is not None and all(word.startswith("-") for word in words[1:option]):
            return script_kind(words[option + 1])
        return "check" if inline is None else script_kind(inline)
    return "check"


class Command:
    """One simple command, as reported just before it ran; `statuses` are still those of the pipeline before it."""

    def __init__(self, text: str, folder: str = "", statuses: str = "0", job: str = "", function: str = "") -> None:
        self.text, self.folder, self.job, self.function = text, folder, job, function
        self.statuses = [int(status) for status in re.findall(r"\d+", statuses)] or [0]
        self.kind = command_kind(text)
        self.status: int | None = None  # None while nobody has seen it end
        self.detached = False
        self.clock = 0  # the length of the watcher's journal when it started
        self.printed_before = ""

    @functools.cached_property
    def name(self) -> str:
        return self.text if "\n" in self.text else re.sub(r" (\d*|&)(>>?|>&) ?[^\s'\"]+(?=$| \d*>)", "", self.text)


class Output:
    """The head and tail of any amount of output."""

    def __init__(self, room: int) -> None:
        self.room, self.head, self.tail, self.size = room, b"", b"", 0

    def add(self, data: bytes) -> None:
        wanted, kept = self.room // 3 - len(self.head), self.room - self.room // 3
        self.head += data[:wanted]
        self.tail = (self.tail + data[max(wanted, len(data) - kept) :])[-kept:]
        self.size += len(data)

    def text(self) -> str:
        left_out = self.size - len(self.head) - len(self.tail)
        gap = f"\n[… {left_out:,} bytes left out …]\n".encode() if left_out else b""
        text = re.sub(ESCAPE_SEQUENCE, "", (self.head + gap + self.tail).decode(errors="replace"))
        if "\r" in text:  # a progress bar keeps its last state
            text = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
        return hide(re.sub(r"[\x00-\x08\x0b-\x1f\x7f]", "", text))


class Trace:
    """Takes the tracer's reports. The shell waits meanwhile, so a look at the files falls exactly between commands."""

    def __init__(self, line: str, watcher: Watcher, output: Output) -> None:
        self.line, self.watcher, self.output = line, watcher, output
        self.shells: dict[str, list[Command]] = {}
        self.endings: dict[str, Command] = {}
        self.commands: list[Command] = []
        self.actor, self.looks, self.whole, self.printed = "user", 0, True, ""
        if re.search(REDIRECTS_TO_FILE, line):  # `{ ...; } > file` writes before anything is reported
            self.hand_over("tool")

    def hand_over(self, actor: str) -> None:
        if self.looks < MAX_LOOKS and (actor, self.actor) != ("tool", "tool"):
            self.watcher.look(self.actor)
            self.looks, self.actor, self.printed = self.looks + 1, actor, self.output.text()
        elif actor == "tool":
            self.actor = actor

    def begin(self, command: Command, shell: str = "top") -> None:
        earlier = self.shells.setdefault(shell, [])
        if command.kind in ("check", "opaque") and not (earlier and earlier[-1].text == command.text):
            self.hand_over("check")
        elif command.kind == "change" and not (self.actor == "check" and command.text.startswith("tee ")):
            self.hand_over("tool")
        command.clock, command.printed_before = len(self.watcher.journal), self.printed
        earlier.append(command)
        self.commands.append(command)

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

    def resolve(self, shell: str, exit_status: int | None, detached: bool = False) -> None:
        """Walks one shell's commands backwards. Each report holds the statuses of the pipeline that ended before it."""
        own = self.shells.get(shell, [])
        elements = [(float(place), command, "") for place, command in enumerate(own, 1)]
        substitutions: list[tuple[str, Command | None]] = []
        for child in self.children.get(shell, []):
            place, depth, _ = map(int, child.rpartition("/")[2].split("."))
            first, host = self.shells[child][0], own[place - 1] if 0 < place <= len(own) else None
            if host and host.statuses == first.statuses and substitutes(host.text, first.text):
                substitutions.append((child, host))
            elif depth > 1 or re.search(SUBSTITUTION, self.line):  # its place among the statuses is unknown
                substitutions.append((child, None))
                self.whole &= not any(any(report.statuses) for report in (*self.commands, *self.endings.values()))
            else:
                elements.append((place + 0.5, first, child))
        elements.sort(key=lambda element: element[0])
        after, doubt = self.endings.get(shell), detached
        while elements:
            _, last, child = elements[-1]
            statuses: list[int | None] = [*after.statuses] if after else [exit_status]
            launched = bool(after and after.job != last.job and not re.search(r"[<>]\(", last.text))
            if launched or (not child and re.match(HEADER, last.text)):
                statuses = [None]  # it set no status, so what was reported belongs to something earlier
            doubt |= launched and bool(re.search(PIPE + r"[^;\n]*[^&>|]&(?![&>])", self.line))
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

    @functools.cached_property
    def children(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for shell in self.shells:
            found.setdefault(shell.rpartition("/")[0], []).append(shell)
        return found

    def checks(self, exit_status: int) -> list[Command]:
        """The checks that ran in the foreground. A function or eval reports only the last status of a pipeline."""
        self.resolve("top", exit_status)
        functions = {command.function for command in self.commands} - {""}
        hidden = functions or any(re.match(r"eval (?!\"?\$\()", command.text) for command in self.commands)
        blind = not self.whole or (hidden and re.search(PIPE, self.line))
        found = [command for command in self.commands if command.kind in ("check", "opaque") and not command.detached]
        for command in found:
            if command.status == 0 and (blind or command.kind == "opaque"):
                command.status = None
        return [command for command in found if command.text.partition(" ")[0] not in functions]


def substitutes(outer: str, inner: str) -> bool:
    """Whether a subshell that began with `inner` is a $(...), `...` or <(...) written in `outer`."""
    start = re.split(r"[$<>(]|\d>", "".join(inner.split()))[0]
    return any(start in part.partition(")")[0] for part in re.split(SUBSTITUTION, "".join(outer.split()))[1:])


class Run(NamedTuple):
    output: str
    status: int
    stopped: str  # why the program ended it, if it did
    checks: list[Command]
    echoes: list[str]  # the commands in it that only look or print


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


def discard(pipe: IO[bytes]) -> None:
    """Keeps a background job that is still printing from blocking, or dying of a closed pipe."""
    with pipe:
        while os.read(pipe.fileno(), 1 << 16):
            pass


def follow(process: subprocess.Popen[bytes], trace: Trace, pipes: list[int], seconds: float, emit: Emit) -> str:
    """Takes output and reports until the shell itself ends, and returns "", or until the time is up."""
    output, reports, answers = pipes
    watched, pending = [output, reports] if sys.platform != "win32" else [output], b""
    deadline = (shown := time.monotonic()) + seconds
    while process.poll() is None:
        ready = readable(watched, 0.05 if output in watched and "top" not in trace.endings else 0.0002)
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
    import shutil

    bash, folder = shutil.which("bash"), watcher.places.project
    if not bash and not os.path.exists("/bin/sh"):
        raise Failure("There is no shell here, so commands cannot run. On Windows, start codehamr inside WSL2.")
    trace, stopped = Trace(line, watcher, Output(room)), ""
    descriptors = reports, reporting, listening, answers = (*os.pipe(), *os.pipe())
    try:
        if bash and sys.platform != "win32":  # the shell holds both ends of one pipe, so that it never breaks
            moves = f"exec 197<&{reports} 198>&{reporting} 199<&{listening} {reports}<&- {reporting}>&- {listening}<&-"
            arguments, shared = (
                [bash, "-c", f"{moves}; {' '.join(TRACER.splitlines())}\n{line}", "bash"],
                descriptors[:3],
            )
        else:
            arguments, shared = [bash or "/bin/sh", "-c", line], ()
            (whole := Command(line)).kind = line_kind(line)
            trace.begin(whole)
        process = spawn(arguments, folder, stderr=-2, pass_fds=shared, bufsize=0)  # -2 is subprocess.STDOUT
        assert process.stdout
        try:
            stopped = follow(process, trace, [process.stdout.fileno(), reports, answers], seconds, emit)
        except KeyboardInterrupt:
            stopped = "interrupted by the user"
        finally:
            if stopped or process.returncode is None:
                kill_tree(process, folder)
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
    status = process.wait() if process.wait() >= 0 else 128 - process.returncode
    for _ in range(16):  # what the pipe still holds
        if not (readable([process.stdout.fileno()], 0) and (data := process.stdout.read(1 << 16))):
            break
        trace.output.add(data)
    background(functools.partial(discard, process.stdout))
    if trace.actor != "user":
        watcher.look(trace.actor)
    echoes = [command.text for command in trace.commands if command.kind == "look"]
    return Run(trace.output.text(), status, stopped, trace.checks(status), echoes)


# ━━ 9 Permission ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# Every command, write and outside read passes `require`. An approval covers what was shown and is never stored.

EDITS = ("edit", "")  # the grant for edits inside the project; a command's is ("run", its text)


class Denied(Failure):
    pass


class Gate:
    def __init__(self, yolo: bool, readonly: bool, ask: Ask, emit: Emit) -> None:
        self.everything, self.readonly, self.ask, self.emit = yolo, readonly, ask, emit
        self.grants: set[tuple[str, str]] = set()
        self.unasked = False  # whether this turn needed somebody to ask, and had nobody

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
                answer = self.ask(f"{wish}? [y]es{always}, [e]verything, [n]o and why")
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


# ━━ 10 Receipts ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# Judges a final reply against the turn's own record of commands, statuses and files. The reply only points into it.

NAMES_A_TEST = r"(?i)(?<!la)(?<!con)test|(?<!in)(?<!re)spec(?![it])|check(?!out|sum|point)|\b(jest|mocha|tox|nox)\b"
NOT_FOUND = r"(?m): No module named [\w.]+$|Missing script: |No rule to make target .(test|check)|: can't open file "
LABEL = r"(?im)(?:^[ \t>#*_`+-]*|(?<=[.!]) +[*_`]*){}[*_`]*[ \t]*:(?:[*_]+(?=\s)|\*\*)?"
FENCE = r"(?s)```(?:[\w-]*\n)?(.*?)(?:```|$)"
WAY_OUT = "If no check can pass, reply with a line `Unverified: <reason>`."


def labelled(label: str, reply: str) -> list[str]:
    """What follows each use of a label. In a fence, which may hold code, its capital letter is required."""
    matches = re.finditer(LABEL.format(label), reply)
    return [reply[m.end() :] for m in matches if label in m[0] or reply.count("```", 0, m.start()) % 2 == 0][-20:]


def readings(offer: str) -> Iterator[list[str]]:
    """The ways to read what follows `Receipt:`, each as lines that must all be in the output."""
    line, _, rest = offer.strip().partition("\n")
    if fenced := re.match(FENCE, offer.strip()) or re.match(FENCE, rest.strip()):
        yield [row.strip() for row in fenced[1].split("\n") if not re.fullmatch(r"\s*(\$ .*|\.\.\.|…)?\s*", row)]
    line = line.strip()
    bare = line.removeprefix("- ").strip("*_`'\"“”‘’<> \t")
    spans = re.findall(r"`([^`]+)`|\"([^\"]+)\"|“([^”]+)”|\*\*(.+?)\*\*", line)
    for piece in (line, bare, bare.removesuffix(".").rstrip("*_`'\"”’"), *map("".join, spans[::-1])):
        yield [piece.strip()]


def quoted_line(reading: list[str], output: str, but_not_in: str = "") -> str:
    """The line of `output` that holds the end of a quote. A piece under 8 characters must be a whole line."""
    lines, found = [line.strip() for line in output.split("\n")], ""
    for piece in reading:
        whole = len("".join(reading)) < 8
        found = next((line for line in lines[::-1] if piece == line or (not whole and piece in line)), "")
        if not found:
            return ""
    return found if found and output.count(reading[-1]) > but_not_in.count(reading[-1]) else ""


def fault_of(run: Run) -> str:
    """Why no check in this call counts, whatever the files do."""
    if run.stopped:
        return run.stopped
    for check in run.checks:
        if check.status is None:
            return f"the result of `{brief(check.name, 60)}` is hidden; run it as a command of its own"
        if check.status == 141:
            return f"`{brief(check.name, 60)}` was cut off by a closed pipe; use tail, not head"
        if check.status:
            return f"`{brief(check.name, 60)}` failed with status {check.status}"
    return f"it ended with status {run.status}" if run.status else ""


class Proof(NamedTuple):
    checks: list[Command]
    line: str


class Ledger:
    """One turn's record."""

    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self.runs: list[Run] = []  # each with its output as the model saw it
        self.history: list[Command] = []  # the checks that really ran, in order
        self.tried_writing = self.was_denied = False
        watcher.begin_turn()

    def record(self, run: Run) -> Run:
        fault = fault_of(run) if run.stopped or not run.status else ""
        status_line = f"[exit status {run.status}{', but ' * bool(fault and not run.status)}{'; ' * bool(fault and run.status)}{fault}]"
        missing = len(run.output) < 1000 and re.search(NOT_FOUND, run.output)
        self.history += [check for check in run.checks if check.status != 127 and not (check.status and missing)]
        self.runs.append(run._replace(output=f"{run.output.rstrip()}\n{status_line}".lstrip("\n")))
        return self.runs[-1]

    def is_test(self, check: Command) -> bool:
        return bool(re.search(NAMES_A_TEST, check.name.replace(str(self.watcher.places.project), "")))

    def still_red(self) -> list[Command]:
        latest = {(check.folder, check.name): check for check in self.history}
        return [check for check in latest.values() if check.status != 0]

    def stale(self, check: Command) -> list[str]:
        return self.watcher.shown(dict.fromkeys(self.watcher.journal[check.clock :]))

    def objection(self, run: Run) -> str:
        """The rule that keeps a call from being a receipt, and what to do about it."""
        if not run.checks:
            return "that output is not from a check; printing, looking, editing and installing prove nothing. Run the tests or the program."
        if fault := fault_of(run):
            return f"that call did not pass: {fault}. Fix the cause and run the check again."
        if changed := self.stale(run.checks[-1]):
            return (
                f"{some(changed, 4)} changed after that check began. Run the check again, and change nothing after it."
            )
        last_test = next(filter(self.is_test, self.history[::-1]), None)
        for red in self.still_red():
            if red is last_test or any((red.folder, red.name) == (check.folder, check.name) for check in run.checks):
                return f"the last run of `{brief(red.name, 60)}` did not pass. Make it pass, and quote that run."
        return ""

    def judge(self, offers: list[str]) -> Proof | str:
        """A proof, or why there is none."""
        if not offers:
            what = "files changed" if self.watcher.changed() else "you tried to change a file, and nothing changed"
            return f"{what}, but there is no receipt. Finish the work, run a real check, and end with `Receipt: <a line of its output>`."
        if any(run.checks for run in self.runs):
            self.watcher.look("user")
        objections = []
        every_reading = [reading for offer in offers[::-1] for reading in readings(offer)]
        for run, reading in itertools.product(self.runs[::-1], every_reading):
            if not quoted_line(reading, run.output):
                continue
            if objection := self.objection(run):
                objections.append(objection)
                continue
            fresh = [check for check in run.checks if not self.stale(check)]
            if line := quoted_line(reading, run.output, fresh[0].printed_before):
                echoed = any(reading[-1] in echo for echo in run.echoes)  # the model's words are no evidence
                return Proof(fresh, run.output.rpartition("\n")[2] if echoed else line)
            objections.append("that line was printed before the check began. Quote the check's own output.")
        return (
            objections
            or ["that text is in no command output of this turn. Run a check and copy one line of its output exactly."]
        )[0]

    def judge_pinned(self, run: Run) -> Proof | str:
        """The user wrote this command, so its own exit status may speak for what the tracer cannot see."""
        fault = fault_of(run._replace(checks=[check for check in run.checks if check.status]))
        if not fault and run.checks and (changed := self.stale(run.checks[-1])):
            fault = f"it changed {some(changed, 4)} while it ran"
        if fault:
            return f"the pinned check did not pass: {fault}. Fix the cause, then reply again.\n{run.output}\n"
        return Proof(run.checks, run.output.split("\n")[-2:][0].strip())

    def red_green(self, proof: Proof) -> bool:
        def turned(red: Command, green: Command) -> bool:
            between = self.watcher.journal[red.clock : green.clock]
            same = (red.folder, red.name) == (green.folder, green.name) and self.history.index(
                red
            ) < self.history.index(green)
            return same and not any(map(TEST_PATH.search, between))

        return any(
            turned(red, green) for red in self.history if red.status not in (0, None, 141) for green in proof.checks
        )

    def facts(self, proof: Proof | None) -> Json:
        changed = self.watcher.changed()
        altered = [name for name in changed if self.watcher.original[name] is not None and TEST_PATH.search(name)]
        return {
            "check": " && ".join(dict.fromkeys(check.name for check in proof.checks)) if proof else "",
            "receipt": proof.line if proof else "",
            "red_green": bool(proof and self.red_green(proof)),
            "changed": self.watcher.shown(changed),
            "tests_changed": self.watcher.shown(altered),
            "still_red": [check.name for check in self.still_red() if self.is_test(check)],
        }


def verdict(status: str, reason: str = "", **facts: Any) -> Json:
    blank = {"check": "", "receipt": "", "red_green": False, "changed": [], "tests_changed": [], "still_red": []}
    return {"status": status, "reason": reason, **blank, "input_tokens": 0, "output_tokens": 0, "cost": 0, **facts}


# ━━ 11 Context and sessions ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# The conversation only grows at its end, on disk as in requests, until one large shrink makes room.

SESSION_FORMAT = 1
DENSE_BYTES = bytes(byte for byte in range(256) if not (chr(byte).islower() and byte < 128) and byte != 32)
INTERRUPTED = "[interrupted: this call may have run in part, or not at all]"


def weigh(value: Any) -> float:
    """Tokens, guessed on the high side: lower-case words are cheap, and a digit is often a token of its own."""
    data = json.dumps(value, ensure_ascii=False).encode(errors="replace")
    words, other = len(data.translate(None, DENSE_BYTES)), len(data.translate(None, b"0123456789"))
    return words / 4.5 + (other - words) / 2 + (len(data) - other)


def fewest_tokens(value: Any) -> float:
    """No tokenizer gets by with less."""
    return len(re.sub(r"(.)\1{3,}", "", json.dumps(value, ensure_ascii=False))) / 8


class Step:
    """A prompt, or a reply with its results. `author` is "user", or the model and server that replied."""

    def __init__(self, author: str, items: list[Json]) -> None:
        self.author, self.items = author, items

    @functools.cached_property
    def weight(self) -> float:
        return weigh([[item.get(key) for key in ("content", "summary", "arguments", "output")] for item in self.items])

    def add(self, item: Json) -> None:
        self.items.append(item)
        self.__dict__.pop("weight", None)

    def unanswered(self) -> list[str]:
        answered = {item["call_id"] for item in self.items if "output" in item}
        return [item["call_id"] for item in self.items if "arguments" in item and item["call_id"] not in answered]

    def stubbed(self, longest: int = 120) -> Step:
        """Long texts give way to their ends, where the results are. Doing it twice changes nothing more."""

        def stub(text: Any) -> Any:
            if not isinstance(text, str) or len(text) <= longest + 40:
                return text
            return f"{text[: longest // 3]} [… dropped to save room …] {text[-longest * 2 // 3 :]}"

        items = [dict(item) for item in self.items if item["type"] != "reasoning"]
        for item in items:
            if "arguments" in item:
                arguments = {key: stub(value) for key, value in pick(dict, parse_json(item["arguments"])).items()}
                item["arguments"] = json.dumps(arguments, ensure_ascii=False)
            item.update({key: stub(item[key]) for key in ("output", "content") if key in item})
        return self if self.author == "user" else Step(self.author, items)


def result_item(call_id: str, output: str) -> Json:
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def shrunk(steps: list[Step], budget: float) -> list[Step]:
    """Keeps the newest tenth of the budget whole and makes stubs of the rest. Stubs and earlier prompts may then take a
    fifth each, oldest out first. The current prompt always stays, and the newest step whenever it can."""
    prompt = next(step for step in steps[::-1] if step.author == "user")
    newest, boundary, spent = steps[-1], len(steps) - 1, 0.0
    while boundary and (spent := spent + steps[boundary - 1].weight) < budget / 10:
        boundary -= 1
    kept = [step.stubbed() for step in steps[:boundary]] + steps[boundary:]
    longest = int(budget * 4)
    while newest is not prompt and prompt.weight + kept[-1].weight > budget and longest > 40:
        kept[-1] = newest.stubbed(longest := longest * 2 // 3)
    if prompt.weight + kept[-1].weight > budget and newest is not prompt:
        kept.pop()
    for users in (False, True):
        loose = [step for step in kept[:-1] if (step.author == "user") == users and step is not prompt]
        held, total = sum(step.weight for step in loose), sum(step.weight for step in kept)
        allowed = budget / 3 if held <= budget / 3 or users else budget / 5  # dropping breaks the cache, so drop well
        gone = set()
        for step in loose:
            if held > allowed or total > budget * 0.8:
                gone.add(step)
                held, total = held - step.weight, total - step.weight
        kept = [step for step in kept if step not in gone]
    return list(itertools.dropwhile(lambda step: step.author != "user", kept))


class Session:
    """The conversation and its file. Each process writes a file of its own, even when it resumes another's."""

    def __init__(self, places: Places, instructions: str, emit: Emit) -> None:
        self.places, self.instructions, self.emit = places, instructions, emit
        self.id = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"
        self.steps: list[Step] = []
        self.call_ids: set[str] = set()
        self.totals: Json = {"input_tokens": 0, "output_tokens": 0, "cost": 0}
        self.path: Path | None = None
        self.saving = True

    def snapshot(self, steps: list[Step]) -> Json:
        return {"type": "steps", "steps": [{"author": step.author, "items": step.items} for step in steps]}

    def apply(self, record: Json) -> None:
        kind = record.get("type")
        if kind == "session":
            self.instructions = record["instructions"]
        elif kind == "steps":
            self.steps = [Step(step["author"], step["items"]) for step in record["steps"]]
        elif kind == "step":
            self.steps.append(Step(record["author"], record["items"]))
        elif kind == "item" and (
            "output" not in record["item"] or record["item"]["call_id"] in self.steps[-1].unanswered()
        ):
            self.steps[-1].add(record["item"])
        elif kind == "usage":
            self.totals = {key: total + record[key] for key, total in self.totals.items()}

    def record(self, record: Json) -> None:
        if self.saving:
            try:
                self.path = self.path or self.create()
                append_line(self.path, json.dumps(record))
            except OSError as error:
                self.saving = False
                self.emit("notice", text=f"This session is not being saved ({cause(error)}).")
        self.apply(record)

    def create(self) -> Path:
        head = {"type": "session", "format": SESSION_FORMAT, "instructions": self.instructions}
        records = (head, self.snapshot(self.steps), {"type": "usage", **self.totals})
        path = self.places.own(f"sessions/{self.id}.jsonl")
        write_whole(path, hide("".join(json.dumps(record) + "\n" for record in records)).encode(), 0o600)
        return path

    def resume(self) -> None:
        files = [path for path in self.places.project.glob(".codehamr/sessions/*.jsonl") if resolved(path) == path]
        if not files:
            raise Failure("This project has no session to resume. Leave out --resume to begin one.")
        records = json_lines(latest := max(files, key=lambda path: path.stat().st_mtime_ns))
        head = next(records, None)
        if pick(int, head, "format") != SESSION_FORMAT:
            raise Failure(f"{latest} is damaged or was written by a newer codehamr. Update, or move the file away.")
        for record in itertools.chain([head], records):
            with contextlib.suppress(LookupError, TypeError, AttributeError):
                self.apply(record)
        self.steps = list(itertools.dropwhile(lambda step: step.author != "user", self.steps))
        self.call_ids = {item["call_id"] for step in self.steps for item in step.items if "call_id" in item}

    def items(self, identity: str) -> list[Json]:
        """The request's input. Every call gets a result, and reasoning goes back only to its own author."""
        items = []
        for step in self.steps:
            own = [item for item in step.items if item["type"] != "reasoning" or step.author == identity]
            lost = [result_item(call_id, INTERRUPTED) for call_id in step.unanswered()]
            items += own + lost
        return items


# ━━ 12 Agent loop ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# Emits events and asks questions, and knows nothing of the terminal. KeyboardInterrupt cancels a turn at any moment.


class Agent:
    def __init__(self, options: argparse.Namespace, emit: Emit, ask: Ask) -> None:
        self.options, self.listener, self.log = options, emit, False
        self.places = Places()
        self.config = Config(self.places)
        self.gate = Gate(options.yolo, options.readonly, ask, self.emit)
        self.watcher = Watcher(self.places)
        self.ledger = Ledger(self.watcher)
        self.seen: set[int] = set()  # calls with their results, since the last change or shrink
        self.hinted = False
        named = options.model in self.config.profiles
        self.first_profile = options.model if named else self.config.active
        self.url = os.environ.get("CODEHAMR_URL", "").strip()  # it overrides the first profile only
        self.use(self.first_profile, "" if named else options.model)
        self.clear()
        if options.resume:
            self.session.resume()
        if self.config.logging:
            with contextlib.suppress(OSError):
                write_whole(self.places.own("log.txt"), b"", 0o600)
                self.log = True

    def use(self, name: str, model: str = "") -> None:
        url = self.url if name == self.first_profile else ""
        self.client = Client(self.config.profile(name, None if self.options.yolo else self.gate.ask, model, url))
        self.scale, self.last_input = 1.0, 0  # the server's tokens for each of ours, and its last count

    def clear(self) -> None:
        self.session = Session(self.places, session_instructions(self.places, self.pinned, self.emit), self.emit)
        self.last_input = 0

    @property
    def pinned(self) -> str:
        return self.options.check or self.config.check

    @property
    def fields(self) -> Json:
        return {"instructions": self.session.instructions, "tools": TOOLS, "session_id": self.session.id}

    def emit(self, kind: str, **fields: Any) -> None:
        if self.log and kind not in (*DELTAS.values(), "phase", "output"):
            with contextlib.suppress(OSError):
                entry = "\n".join(f"  {key}: {value}" for key, value in fields.items())
                append_line(self.places.own("log.txt"), f"{time.strftime('%H:%M:%S')} {kind}\n{entry}")
        self.listener(kind, **fields)

    def turn(self, prompt: str) -> Json:
        """Always ends in a verdict."""
        self.ledger, self.seen, self.gate.unasked = Ledger(self.watcher), set(), False
        before, proof = self.session.totals, None
        try:
            self.begin(prompt)
            outcome = self.loop()
            proof = outcome if isinstance(outcome, Proof) else None
            status, reason = (
                ("verified", "") if proof else ("unverified", str(outcome)) if outcome else ("unchanged", "")
            )
        except KeyboardInterrupt:
            status, reason = "cancelled", ""
        except (Failure, OSError) as error:
            status, reason = "error", hide(cause(error))
        facts = self.ledger.facts(proof) | {key: round(self.session.totals[key] - before[key], 9) for key in before}
        ending = verdict(status, reason, **facts | ({"check": self.pinned} if proof and self.pinned else {}))
        if self.session.path:
            self.session.record({"type": "verdict", **ending})
        self.emit("verdict", **ending)
        return ending

    def begin(self, prompt: str) -> None:
        self.emit("prompt", text=prompt)
        self.emit("phase", text="asking the server")
        self.client.survey(self.emit)
        step = Step("user", [message("user", prompt)])
        self.require_room(step)
        self.session.record({"type": "step", "author": step.author, "items": step.items})

    def loop(self) -> Proof | str | None:
        """Returns a proof, why there is none, or None if none was needed."""
        stalls, rejections, unfinished = 0, 0, ""
        for _ in range(self.options.max_steps):
            text, calls, cut = self.step()
            if calls:
                stall = "" if sum([self.answer(call) for call in calls]) else "kept repeating the same calls"
            elif cut or not text.strip():
                stall = "kept running into the output limit" if cut else "kept sending empty replies"
                self.note(f"Your reply was cut off. Go on, briefly. If it was a call: {SMALLER}" if cut else EMPTY)
                unfinished += text
            else:
                self.emit("reply", text=unfinished + text)
                outcome, final = self.conclude(unfinished + text)
                if final or not isinstance(outcome, str) or rejections == MAX_REJECTIONS:
                    return outcome.partition(". ")[0] if isinstance(outcome, str) and not final else outcome
                self.emit("rejection", text=outcome)
                self.note(f"Not accepted: {outcome} {WAY_OUT}")
                stall, rejections, unfinished = "", rejections + 1, ""
            stalls = stalls + 1 if stall else max(stalls - 0.5, 0)
            if stalls >= MAX_STALLS:
                return f"stopped, because the model {stall}"
        return f"stopped at the limit of {self.options.max_steps} steps"

    def conclude(self, reply: str) -> tuple[Proof | str | None, bool]:
        """The outcome of a final reply, and whether the model gets no chance to mend it."""
        offers, gave_up = labelled("Receipt", reply), labelled("Unverified", reply)
        changed = self.watcher.changed()
        needed = offers or changed or self.ledger.tried_writing or (self.pinned and self.options.print)
        excuse = gave_up and "the model says: " + brief(gave_up[-1].strip().partition("\n")[0].strip("*_` "), 300)
        if self.gate.unasked:
            return "a call was denied, with nobody to ask; --yolo approves everything", True
        if needed and self.pinned:
            try:
                run = self.shell(self.pinned, MAX_COMMAND_SECONDS, approved=bool(self.options.check))
            except Denied:
                return "the pinned check was not allowed to run; --yolo approves it", True
            self.emit("result", tool="bash", text=run.output, failed=bool(run.status))
            outcome = self.ledger.judge_pinned(run)
            return (excuse, True) if excuse and isinstance(outcome, str) else (outcome, False)
        if excuse or (needed and self.ledger.was_denied and not changed and not offers):
            return excuse or "the change was denied", True
        return (self.ledger.judge(offers) if needed else None), False

    def note(self, text: str) -> None:
        self.session.record({"type": "step", "author": "codehamr", "items": [message("user", NOTE + text)]})

    def budget(self) -> float:
        """The weight that the conversation may have, after the instructions, the schemas and room for a reply."""
        window, wish = self.client.window, self.client.profile.max_tokens
        reserve = max(min(window / 5, MAX_REPLY_TOKENS), min(wish, window / 2))
        return (window - reserve) / self.scale - self.harness(self.session.instructions)

    @staticmethod
    @functools.lru_cache(1)
    def harness(instructions: str) -> float:
        return weigh([instructions, TOOLS])

    def tokens(self, steps: list[Step]) -> int:
        return int(self.scale * (self.harness(self.session.instructions) + sum(step.weight for step in steps)))

    def require_room(self, prompt: Step) -> None:
        if prompt.weight > self.budget():
            sizes = f"about {self.tokens([prompt]):,} tokens, and the window of {self.client.window:,}"
            cure = RAISE_WINDOW if self.client.window < self.client.profile.window else "Or raise context_size."
            raise Failure(f"The prompt and instructions need {sizes} must also hold a reply.\nShorten them. {cure}")

    def shrink(self) -> None:
        self.require_room(next(step for step in self.session.steps[::-1] if step.author == "user"))
        changed = some(self.watcher.shown(self.watcher.changed()), 20)
        reminder = f"{NOTE}Older steps were shortened. Files you have changed: {changed}.\n" if changed else ""
        steps = shrunk(self.session.steps, self.budget() - weigh(reminder))
        if results := [item for step in steps for item in step.items if "output" in item]:
            results[-1]["output"] = reminder + results[-1]["output"]
        self.session.record(self.session.snapshot(steps))
        self.seen, self.last_input = set(), 0
        self.emit("shrink", tokens=self.tokens(steps))

    def request(self) -> Reply:
        """Sends what fits. If the server refuses it or silently cuts it, learns from that and sends less."""
        client, refused = self.client, None
        for _ in range(6):
            if sum(step.weight for step in self.session.steps) > self.budget():
                self.shrink()
            items, guess = self.session.items(client.identity), self.tokens(self.session.steps)
            if items == refused:
                break
            most = min(client.profile.max_tokens or MAX_REPLY_TOKENS, int((client.window - guess) * 0.9))
            try:
                reply = client.complete(self.fields, items, max(most, 32), self.emit)
                self.account(reply, items, guess)
                return reply
            except Overflow as overflow:
                refused = items
                if 0 < overflow.window < client.window:
                    client.window = overflow.window
                if guess < client.window * 0.9:  # so the guess was too low
                    self.scale *= client.window / guess
                self.emit("notice", text=f"{overflow} Going on in a window of {client.window:,} tokens.")
        raise Failure(f"The conversation does not fit the server's window, however it is shortened.\n{RAISE_WINDOW}")

    def account(self, reply: Reply, items: list[Json], guess: int) -> None:
        counted, client = reply.tokens("input"), self.client
        usage = {"input_tokens": counted, "output_tokens": reply.tokens("output"), "cost": reply.cost()}
        self.session.record({"type": "usage", **usage})
        seconds = round(time.monotonic() - reply.began, 3)
        self.emit(
            "usage", **usage, used=(counted or guess) + reply.tokens("output"), window=client.window, seconds=seconds
        )
        if counted > 256 and guess > 2048 and (client.is_ollama or not (client.profile.key or client.served)):
            fell = client.is_ollama and counted < self.last_input and guess > client.window / 2
            if fell or (counted < guess * 0.6 and counted < fewest_tokens(items)):
                window = client.served or max(1 << (counted - 1).bit_length(), 2048)
                raise Overflow(f"The server silently cut the prompt. {RAISE_WINDOW}", window)
        if counted:
            self.scale = min(max(self.scale * counted / guess, 0.2), 5)
        self.last_input = 0 if reply.of("reasoning") else counted  # templates may drop old reasoning

    def step(self) -> tuple[str, list[Call], bool]:
        reply = self.request()
        text, sent = "".join(reply.deltas), reply.of("function_call")
        if not sent and not self.hinted and (re.search(LEAKED_CALL, text) or split_printed_calls(text)[1]):
            self.hinted = True
            self.emit(
                "notice", text="The model printed a call as text. Check the server's tool parser and chat template."
            )
        if not sent:
            text, sent = split_printed_calls(without_repetition(text) if reply.cut else text)
        calls = [repair_call(item, self.session.call_ids) for item in sent]
        phase = {"phase": item["phase"] for item in reply.of("message") if item.get("phase")}
        items = [message("assistant", text) | phase] * bool(text.strip()) + [call.item for call in calls]
        if items:
            self.session.record(
                {"type": "step", "author": self.client.identity, "items": reply.of("reasoning") + items}
            )
        return text, calls, reply.cut

    def answer(self, call: Call) -> bool:
        """Runs a call and records its result. Returns whether that brought anything new."""
        tool, clock, failed, interrupted = call.item["name"], len(self.watcher.journal), True, False
        try:
            if call.error:
                self.ledger.tried_writing |= tool in ("write_file", "edit_file")
                raise Failure(call.error)
            with self.client.kept_loaded():
                if tool == "bash":
                    run = self.shell(call.arguments["command"], call.arguments.get("timeout", 0))
                    output, failed, interrupted = run.output, bool(fault_of(run)), run.stopped.startswith("interrupted")
                else:
                    output, failed = self.file_tool(tool, **call.arguments), False
        except (Failure, OSError, ValueError) as error:
            output = f"Error: {cause(error)}"
            self.ledger.was_denied |= isinstance(error, Denied)
        output = hide(output)
        self.emit("result", tool=tool, text=output, failed=failed)
        if len(self.watcher.journal) > clock:
            self.seen.clear()
        repeated = (mark := hash((tool, *call.arguments.items(), output))) in self.seen
        self.seen.add(mark)
        self.session.record({"type": "item", "item": result_item(call.item["call_id"], REPEATED * repeated + output)})
        if interrupted:
            raise KeyboardInterrupt
        return not repeated

    @property
    def room(self) -> int:
        """Characters for one result: about an eighth of the window."""
        return min(self.client.window // 2, 40_000)

    def shell(self, command: str, seconds: int, approved: bool = False) -> Run:
        self.emit("call", tool="bash", text=command)
        if not approved:
            self.gate.require("Run this", ("run", command))
        self.emit("phase", text="running a command")
        seconds = min(seconds, MAX_COMMAND_SECONDS) if seconds > 0 else COMMAND_SECONDS
        return self.ledger.record(run_shell(command, seconds, self.room, self.watcher, self.emit))

    def file_tool(self, tool: str, path: str, **arguments: Any) -> str:
        project = self.places.project
        file = resolved(project / os.path.expanduser(path))
        shown = file.relative_to(project).as_posix() if file.is_relative_to(project) else str(file)
        self.emit("call", tool=tool, text=shown)
        if tool == "read_file":
            if not file.is_relative_to(project):
                self.gate.require("Read this, outside the project")
            return read_file(file, self.room, **arguments)
        name = self.watcher.name_of(file)
        self.ledger.tried_writing |= bool(name)
        after = planned_text(before := current_text(file), arguments)
        data, rows = after.encode(errors="surrogateescape"), numbered_diff(before or "", after)
        self.emit("diff", rows=[hide(row) for row in rows], asks=self.gate.asks(edit_grant(file, project)))
        self.gate.require(f"Write {shown}", edit_grant(file, project))
        if current_text(file) != before:
            raise Failure(f"{shown} changed while the user was being asked. Read it again.")
        file.parent.mkdir(parents=True, exist_ok=True)
        with self.watcher.writing(name):
            write_whole(file, data)
        added, removed = (sum(row[0] == sign for row in rows) for sign in "+-")
        return f"{'Created' if before is None else 'Changed'} {shown}: {added} lines added, {removed} removed."


# ━━ 13 Lines and plain mode ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# What each event looks like, for every front end. All outside text passes `printable` on its way to a screen.

Line = list[tuple[str, str]]  # pieces of style names and text
UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
BADGES = {
    "verified": ("green", "✓ VERIFIED"),
    "unverified": ("yellow", "✗ UNVERIFIED"),
    "error": ("red", "! ERROR"),
    "unchanged": ("dim", "○ unchanged"),
    "cancelled": ("dim", "■ cancelled"),
}
VERBS = {"bash": "$", "read_file": "read", "write_file": "write", "edit_file": "edit"}


def printable(text: str) -> str:
    """Control characters are spelt out, so that they do nothing and hide nothing."""
    return UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], hide(text))


def block(style: str, text: str, lead: str = "") -> list[Line]:
    return [[(style, (" " * len(lead) if n else lead) + row)] for n, row in enumerate(text.split("\n"))]


def dollars(cost: float) -> str:
    return f"${cost:.2f}" if cost >= 0.1 else f"${cost:.4f}"


def verdict_lines(event: Json) -> list[Line]:
    colour, badge = BADGES[event["status"]]
    headline, _, advice = event["reason"].partition("\n")
    if event["status"] == "unchanged":
        headline = "no project file was changed"
    head = [(colour, badge)] if colour == "dim" else [(f"{colour} bold reverse", f" {badge} ")]
    if event["red_green"]:
        head += [("", "  "), ("red", "red"), ("", " → "), ("green", "green")]
    lines = [head + [(colour, f"  {headline}")] * bool(headline), *block("", advice, "  ") * bool(advice)]
    details = (
        ("check", "", brief(event["check"], 300)),
        ("receipt", "bold", brief(event["receipt"], 300)),
        ("changed", "", some(event["changed"])),
        ("tests changed", "yellow", some(event["tests_changed"], 50)),
        ("still red", "red", some([brief(name) for name in event["still_red"]])),
    )
    width = max((len(label) for label, _, text in details if text), default=0)
    return lines + [
        [(colour, " │ "), ("dim", f"{label:{width}}  "), (style, text)] for label, style, text in details if text
    ]


def event_lines(kind: str, event: Json) -> list[Line]:
    text = event.get("text", "")
    if kind == "call":
        return block("bold", text, f"{VERBS[event['tool']]} ")
    if kind == "diff":
        rows = event["rows"] if event["asks"] else event["rows"][:40]
        lines = [[({"+": "green", "-": "red"}.get(row[0], "dim"), f"  {row}")] for row in rows]
        return lines + block("dim", f"  … {len(event['rows']) - len(rows)} more rows") * (
            len(rows) < len(event["rows"])
        )
    if kind == "result" and (event["failed"] or event["tool"] == "bash"):
        *rows, last = text.split("\n")
        shown = [f"… {len(rows) - 4} more lines"] * (len(rows) > 5) + rows[-4 if len(rows) > 5 else 0 :]
        return [[("dim", f"  {row[:200]}")] for row in shown] + block("red" if event["failed"] else "dim", last, "  ")
    if kind == "rejection":
        return [[("yellow bold", "↩ Rejected: "), ("yellow", text.partition(". ")[0])]]
    if kind == "retry":
        return block("yellow", f"{text}; trying again in {event['seconds']:g} s", "! ")
    if kind == "shrink":
        return block("dim", f"Made room: older steps were shortened to {event['tokens']:,} tokens.")
    if kind == "verdict":
        return verdict_lines(event)
    return block("yellow", text, "! ") if kind == "notice" else block("", text) if kind == "info" else []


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


class Plain:
    """The line mode, for pipes, dumb terminals and Windows."""

    def __init__(self) -> None:
        self.open_line = ""  # the kind of text whose last line is unfinished

    def emit(self, kind: str, **event: Any) -> None:
        streamed = kind in ("text", "reasoning") and event["text"]
        lines = event_lines(kind, event)
        if self.open_line and (lines or kind == "usage" or (streamed and kind != self.open_line)):
            put(sys.stdout, "\n")
            self.open_line = ""
        if streamed:
            put(sys.stdout, "(thinking) " * (kind == "reasoning" != self.open_line) + printable(event["text"]))
            self.open_line = kind
        put_lines(sys.stdout, lines)

    def ask(self, question: str, secret: bool = False) -> str:
        if secret and sys.stdin.isatty():
            import getpass

            return getpass.getpass(f"{question} ").strip()
        put(sys.stdout, f"{printable(question)} ")
        if not (line := sys.stdin.readline()):
            put(sys.stdout, "\n")
            raise EOFError
        return line.strip()

    def read_prompt(self) -> str:
        return self.ask(">")


# ━━ 14 Keys and editor ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# Pure. Text from the keyboard becomes keys, and keys change a draft.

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
    def __init__(self, capability: Callable[[str], str]) -> None:
        self.names = {capability(codes[0]): name for name, codes in KEYS.items()}
        self.names |= {code: name for name, codes in KEYS.items() for code in codes[1:]}
        self.pending = ""
        self.paste: list[str] | None = None

    def feed(self, text: str) -> Iterator[tuple[str, str]]:
        """Yields names of keys, or "text" with what was typed or pasted."""
        if self.paste is None and "\x1b" not in self.pending + text and re.search(r"\r[^\r]", text):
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


def fitting(text: str, width: int) -> int:
    """How many characters fit in so many cells."""
    head = text[: width * 4]
    if head.isascii():
        return min(len(text), width)
    return sum(used <= width for used in itertools.accumulate(map(cells, head)))


class Editor:
    def __init__(self, history: list[str]) -> None:
        self.history, self.pastes = history, list[str]()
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

    def unfolded(self, show: Callable[[str], str], text: str) -> str:
        return text.translate(
            {FOLDED + n: show(paste) for n, paste in enumerate(self.pastes) if chr(FOLDED + n) in text}
        )

    def label(self, text: str) -> str:
        return self.unfolded(
            lambda paste: f"[pasted {len(paste.splitlines()):,} lines, {len(paste):,} characters]", text
        )

    def layout(self, width: int, secret: bool = False) -> tuple[list[list[tuple[int, str]]], int]:
        """Rows of (place in the draft, what to draw there), each line ending in a blank; and the cursor's row."""
        rows, used, cursor_row = [list[tuple[int, str]]()], 0, 0
        for place, character in enumerate(self.text + "\n"):
            drawn = " " if character == "\n" else "•" if secret else character
            if not drawn.isprintable():
                drawn = printable(self.label(drawn)).expandtabs(4)[:width]
            size = sum(map(cells, drawn))
            if used + size > width:
                rows, used = [*rows, []], 0
            rows[-1].append((place, drawn))
            cursor_row, used = len(rows) - 1 if place == self.at else cursor_row, used + size
            if character == "\n":
                rows, used = [*rows, []], 0
        return rows[:-1], cursor_row

    def target(self, key: str) -> int:
        """Where a key moves to, or deletes up to."""
        before, after = self.text[: self.at][::-1], self.text[self.at :]
        reach = {"word left": r"\W*\w*", "kill word": r"\s*\S*", "home": ".*", "kill left": ".+|\n?"}
        reach |= {"word right": r"\W*\w*", "end": ".*", "kill right": ".+|\n?"}
        backwards = key in ("left", "backspace", "word left", "kill word", "home", "kill left")
        if key in reach:
            length = len(re.findall(f"^(?:{reach[key]})", before if backwards else after)[0])
        else:  # one character with its accents
            marks = itertools.takewhile(
                lambda mark: unicodedata.category(mark) == "Mn", before if backwards else after[1:]
            )
            length = len(list(marks)) + 1
        return max(self.at - length, 0) if backwards else min(self.at + length, len(self.text))

    def climb(self, rows_down: int, width: int) -> None:
        rows, row = self.layout(width)
        if 0 <= row + rows_down < len(rows):
            column, other = self.at - rows[row][0][0], rows[row + rows_down]
            self.at = other[min(column, len(other) - 1)][0]
        elif 0 <= (back := self.recalled - rows_down) <= len(self.history):
            self.draft = self.draft if self.recalled else self.text
            self.set(self.folded(self.history[-back]) if back else self.draft)
            self.recalled = back

    def press(self, key: str, text: str, width: int, completions: Callable[[str], list[str]]) -> None:
        if key == "tab":
            self.cycle = self.cycle[1:] + self.cycle[:1] or completions(self.text)
            self.set(self.cycle[0] if self.cycle else self.text)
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


# ━━ 15 Terminal ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# One thread reads keys and draws. Finished lines are printed once; only the live rows under them are redrawn. The real
# cursor rests hidden on the first live row, so a resize cannot make a redraw erase too much or too little.

XTERM = {"cuu1": "\x1b[A", "ed": "\x1b[J", "clear": "\x1b[H\x1b[2J", "rmam": "\x1b[?7l", "smam": "\x1b[?7h"}
XTERM |= {
    "civis": "\x1b[?25l",
    "cnorm": "\x1b[?25h",
    "sgr0": "\x1b[m",
    "bold": "\x1b[1m",
    "dim": "\x1b[2m",
    "rev": "\x1b[7m",
}
COLOURS = {"red": 1, "green": 2, "yellow": 3, "cyan": 6}
SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
PHASES = {"text": "writing", "reasoning": "thinking", "retry": "waiting to try again"}
TYPING_PAUSE = 1.0  # seconds without a key before a question takes over from a draft


def terminfo() -> tuple[Callable[[str], str], dict[str, str]]:
    """A look-up of this terminal's capabilities, and the code for each style."""
    import curses

    try:
        curses.setupterm()
        known = bool(curses.tigetstr("cuu1") and curses.tigetstr("ed"))
    except curses.error:
        known = False

    def capability(name: str, *numbers: int) -> str:
        if not known:
            return f"\x1b[3{numbers[0]}m" if numbers else XTERM.get(name, "")
        code = curses.tigetstr(name) or b""
        return re.sub(r"\$<[^>]*>", "", (curses.tparm(code, *numbers) if code and numbers else code).decode("latin-1"))

    styles = {
        name: "" if os.environ.get("NO_COLOR") else capability("setaf", number) for name, number in COLOURS.items()
    }
    return capability, styles | {
        "bold": capability("bold"),
        "dim": capability("dim"),
        "reverse": capability("rev"),
        "plain": capability("sgr0"),
    }


class Prose:
    """Streamed text on its way to finished rows, with bold and code styled."""

    def __init__(self, kind: str) -> None:
        self.kind, self.pending, self.fenced, self.begun = kind, "", False, False
        self.marks: set[str] = set()

    def styled(self, row: str, marks: set[str]) -> Line:
        if self.kind == "reasoning" or self.fenced or row.lstrip().startswith("```"):
            return [("cyan" if self.fenced and "```" not in row else "dim", row)]
        line = []
        for piece in re.split(r"(`|\*\*)", row):
            if piece == "`" or (piece == "**" and "cyan" not in marks):
                marks ^= {"cyan" if piece == "`" else "bold"}
            else:
                line.append((" ".join(marks) + " bold" * row.startswith("#"), piece))
        return line

    def rows(self, width: int, ended: bool) -> list[Line]:
        """Takes the rows that can no longer change. Code is left for the terminal to wrap, so it copies whole."""
        done = []
        *lines, last = (self.pending + "\n" * (ended and bool(self.pending))).split("\n")
        for line, whole in [*((line, True) for line in lines), (last, False)]:
            rest = line.removesuffix("\r").expandtabs(4) if whole else line
            while not self.fenced and (fit := max(fitting(rest, width), 1)) < len(rest):
                cut = rest.rfind(" ", 1, fit + 1)
                done.append(self.styled(rest[: cut if cut > 0 else fit], self.marks))
                rest, self.begun = rest[cut + 1 if cut > 0 else fit :], True
            if whole and (rest or self.begun):
                done.append(self.styled(rest, self.marks))
                self.fenced ^= self.kind == "text" and rest.lstrip().startswith("```")
                self.marks, self.begun = set(), True
        self.pending = rest
        return done


class Terminal:
    """The agent's thread calls `emit`, `ask` and `read_prompt`; all else runs on the drawing thread."""

    def __init__(self) -> None:
        import termios

        self.capability, self.styles = terminfo()
        self.cooked, self.keys = termios.tcgetattr(0), Keys(self.capability)
        self.editor, self.answer = Editor([]), Editor([])
        self.events: queue.SimpleQueue[tuple[str, Json]] = queue.SimpleQueue()
        self.replies: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self.wakeup, self.waker = os.pipe()
        self.woken = self.waiting = self.leaving = self.quitting = self.closed = False
        self.finished: list[Line] = []
        self.queued: list[str] = []
        self.prose, self.question, self.answering = Prose("text"), Json(), False
        self.phase, self.tail, self.typed = "", "", 0.0
        self.phase_began = self.turn_began = self.stream_began = self.seconds = self.rate = self.deltas = 0.0
        self.status: Json = {"model": "", "used": 0, "window": 0, "cost": 0}
        self.completions: Callable[[str], list[str]] = lambda _: []
        self.on_typing: Callable[[], object] = lambda: None

    def __enter__(self) -> Terminal:
        self.set_raw(True)
        signal.signal(signal.SIGWINCH, lambda *_: self.emit("resize"))
        self.thread = background(self.run)
        return self

    def __exit__(self, *_: object) -> None:
        self.emit("close")
        self.thread.join(2)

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
        import termios

        mode = [*self.cooked[:6], list(self.cooked[6])]
        if raw:
            mode[0] &= ~(termios.ICRNL | termios.INLCR | termios.IXON)
            mode[3] &= ~(termios.ECHO | termios.ICANON | termios.ISIG | termios.IEXTEN)
            mode[6][termios.VMIN], mode[6][termios.VTIME] = 1, 0
        with contextlib.suppress(termios.error):  # the terminal may be gone
            termios.tcsetattr(0, termios.TCSANOW, mode)
        put(sys.stdout, self.capability("civis") + "\x1b[?2004h" if raw else self.capability("cnorm") + "\x1b[?2004l")

    def run(self) -> None:
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        try:
            while not self.closed:
                self.draw()
                if not select.select([0], [], [], 0.02 if self.phase else 0)[0]:  # only a key may hurry a frame
                    ticking = (self.phase and not self.question) or (self.question and not self.answering)
                    select.select([0, self.wakeup], [], [], 0.08 if ticking else None)
                if self.woken:
                    os.read(self.wakeup, 4096)
                    self.woken = False
                for _ in range(self.events.qsize()):
                    self.take(*self.events.get())
                if select.select([0], [], [], 0)[0]:
                    self.read_keys(decode)
                self.hand_out()
        except BaseException as error:
            os.kill(os.getpid(), signal.SIGTERM)
            if not isinstance(error, (OSError, EOFError)):
                raise
        finally:
            try:
                self.closed = True
                self.draw()
            finally:
                self.set_raw(False)

    def read_keys(self, decode: Callable[[bytes], str]) -> None:
        if not (data := os.read(0, 1 << 16)):
            raise EOFError
        while len(data) < MIB and len(data) > 64 and select.select([0], [], [], 0.005)[0]:  # the rest of a paste
            data += os.read(0, 1 << 16) or b"\0" * MIB
        if self.keys.paste is None and time.monotonic() > self.typed + 0.3:
            self.keys.pending = ""  # a lone Escape
        for key, text in self.keys.feed(decode(data)):
            self.press(key, text)
            self.hand_out()
        self.typed = time.monotonic()

    def take(self, kind: str, event: Json) -> None:
        now, lines = time.monotonic(), event_lines(kind, event)
        if kind in DELTAS.values():
            self.stream_began, self.deltas = self.stream_began or now, self.deltas + 1
            self.rate = self.deltas / (now - self.stream_began) if now > self.stream_began + 0.5 else self.rate
        if lines or kind in ("usage", "close") or (kind in ("text", "reasoning") and kind != self.prose.kind):
            self.finished += self.prose.rows(self.size()[0], ended=True)
            self.prose = Prose(kind)
        if (phase := event["text"] if kind == "phase" else PHASES.get(kind, self.phase)) != self.phase:
            self.phase, self.phase_began = phase, now
        self.finished += [[], *lines, []] if kind == "verdict" else lines
        if kind in ("text", "reasoning"):
            self.prose.pending += event["text"]
        elif kind in ("output", "result"):
            self.tail = event["text"] if kind == "output" else ""
        elif kind == "usage":
            self.status |= {
                "used": event["used"],
                "window": event["window"],
                "cost": self.status["cost"] + event["cost"],
            }
            self.rate = (
                event["output_tokens"] / event["seconds"] if self.deltas > 3 and event["seconds"] > 0.2 else self.rate
            )
            self.stream_began = self.deltas = 0
        elif kind == "status":
            self.status |= event
        elif kind == "prompt":
            self.turn_began, self.stream_began, self.deltas = now, 0, 0
        elif kind in ("question", "ready"):
            self.replies, self.waiting, self.answering = event["replies"], kind == "ready", False
            self.question, self.answer = event if kind == "question" else {}, Editor([])
            self.phase, self.tail, self.turn_began = ("", "", 0) if self.waiting else (self.phase, "", self.turn_began)
        self.seconds = now - self.turn_began if self.turn_began else self.seconds
        self.closed |= kind == "close"

    def hand_out(self) -> None:
        """Gives the agent its next prompt, and lets a question take the keys once no typing is under way."""
        self.answering |= bool(self.question) and (not self.editor.text or time.monotonic() > self.typed + TYPING_PAUSE)
        if self.waiting and self.quitting:
            self.waiting = False
            self.replies.put(None)
        elif self.waiting and self.queued:
            self.waiting, text = False, self.queued.pop(0)
            self.finished += block("cyan bold", self.editor.label(text), "> ")
            self.replies.put(self.editor.unfolded(str, text))

    def press(self, key: str, text: str) -> None:
        editor, leaving, self.leaving = self.answer if self.answering else self.editor, self.leaving, key == "cancel"
        self.quitting |= (key == "cancel" and leaving) or (key == "eof" and not editor.text)
        if (key == "cancel" or self.quitting) and not self.waiting:
            self.editor.set("\n".join(filter(None, [*self.queued, self.editor.text])))
            self.queued, self.question, self.answering = [], {}, False
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        elif key == "enter" and self.answering:
            self.submit_answer()
        elif key == "enter":
            self.queued += [editor.text] * bool(editor.text.strip())
            editor.set("")
        elif key == "redraw":
            editor.set("")
            put(sys.stdout, self.capability("clear"))
        elif key == "suspend":
            self.draw(live=False)
            self.set_raw(False)
            os.kill(0, signal.SIGTSTP)  # the group, since a frozen build has a parent of its own
            time.sleep(0.1)
            self.set_raw(True)
        elif key != "cancel":
            editor.press("delete" if key == "eof" else key, text, self.size()[0] - 2, self.completions)
            if editor is self.editor and editor.text[:1] not in "/":
                self.on_typing()

    def submit_answer(self) -> None:
        """Words that answer no yes-or-no question were meant for the draft, and go there."""
        text, question = self.answer.unfolded(str, self.answer.text).strip(), self.question
        if "[y]es" in question["text"] and not re.fullmatch(r"(?is)y(es)?|a(lways)?|e(verything)?|no?\b.*", text):
            self.editor.set(self.editor.text + self.editor.folded(self.answer.unfolded(str, self.answer.text)))
            self.answer.set("")
            return
        asked = question["text"].partition(" [y]es")[0]
        self.finished.append([("dim", f"  {asked} "), ("", "" if question["secret"] else text)])
        self.question, self.answering, self.phase_began = {}, False, time.monotonic()
        self.replies.put(text)

    def size(self) -> tuple[int, int]:
        """The last column stays free, because terminals disagree about what writing there does."""
        with contextlib.suppress(OSError):
            columns, rows = os.get_terminal_size(1)
            return max((columns or 80) - 1, 5), rows or 24
        return 79, 24

    def editor_rows(self, editor: Editor, active: bool, width: int, most: int) -> list[Line]:
        rows, cursor_row = editor.layout(width - 2, editor is self.answer and self.question["secret"])
        first, lines = max(cursor_row - most + 1, 0), []
        for number, row in enumerate(rows[first : first + most], first):
            line = [("cyan bold" if active else "dim", "  " if number else "> ")]
            for under_cursor, group in itertools.groupby(row, lambda cell: active and cell[0] == editor.at):
                line.append(
                    ("reverse" if under_cursor else "" if active else "dim", "".join(drawn for _, drawn in group))
                )
            lines.append(line)
        return lines

    def status_row(self) -> str:
        status, seconds = self.status, time.monotonic() - self.turn_began if self.turn_began else self.seconds
        parts = (
            status["model"] or "starting",
            status["window"] and f"{status['used'] / status['window']:.0%} of {status['window'] / 1024:.0f}k",
            seconds and duration(seconds),
            self.rate and f"{self.rate:.0f} tok/s",
            status["cost"] and dollars(status["cost"]),
        )
        return "Ctrl+C again quits" if self.leaving else " · ".join(filter(None, parts))

    def live_rows(self, width: int, height: int) -> list[Line]:
        rows = [self.prose.styled(self.prose.pending[-width:], set(self.prose.marks))] * bool(self.prose.pending)
        rows += [[("dim", f"  {row}")] for row in self.tail.rstrip().split("\n")[-5:] if self.tail]
        if self.phase and not self.question:
            waited = time.monotonic() - self.phase_began
            rows.append([("cyan", SPINNER[int(waited * 10) % 10]), ("", f" {self.phase} "), ("dim", duration(waited))])
        rows += [[("dim", f"queued: {brief(self.editor.label(text), width)}")] for text in self.queued]
        if self.question:
            (wrapped := Prose("reasoning")).pending = self.question["text"]
            rows += [[("yellow bold" if self.answering else "dim", line[0][1])] for line in wrapped.rows(width, True)]
        if self.answering:
            rows += self.editor_rows(self.answer, True, width, 3)
        if self.editor.text or not self.answering:
            rows += self.editor_rows(
                self.editor, not self.answering, width, 1 if self.answering else max(height // 2, 1)
            )
        offered = self.completions(self.editor.text) if not self.editor.cycle else self.editor.cycle
        rows.append([("dim", "  " + ("  ".join(name.split()[-1] for name in offered[:20]) or self.status_row()))])
        return rows[-max(height - 1, 1) :]

    def paint(self, line: Line, width: int = sys.maxsize // 8) -> str:
        painted = ""
        for style, text in line:
            text = printable(text).replace("\n", "\\n").expandtabs(4)
            text = text[: fitting(text, max(width, 0))]
            width -= len(text) if text.isascii() else sum(map(cells, text))
            codes = "".join(self.styles[name] for name in style.split())
            painted += f"{codes}{text}{self.styles['plain']}" if codes else text
        return painted

    def draw(self, live: bool = True) -> None:
        """A frame is one write. It erases from the second column, or tmux would keep a copy of a cleared screen."""
        (width, height), code = self.size(), self.capability
        finished, self.finished = self.finished + self.prose.rows(width, ended=False), []
        rows = [self.paint(row, width) for row in self.live_rows(width, height)] if live and not self.closed else []
        frame = f"\r {code('ed')}\r" + "".join(self.paint(line) + "\r\n" for line in finished)
        put(sys.stdout, frame + code("rmam") + "\r\n".join(rows) + code("smam") + "\r" + code("cuu1") * (len(rows) - 1))


def duration(seconds: float) -> str:
    return f"{seconds:.0f}s" if seconds < 59.5 else f"{seconds // 60:.0f}m{int(seconds % 60):02}s"


# ━━ 16 Conversation ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# The interactive session on either front end: prompts, slash commands and the first run.

OPENROUTER_URL = "https://openrouter.ai/api/v1"
KEY_HELP = """\
Enter sends; Alt+Enter or Ctrl+J starts a new line. Up and Down recall prompts; Tab completes commands.
Ctrl+C cancels the turn, and quits if pressed again. Ctrl+D quits. Ctrl+L clears the prompt."""


class Conversation:
    def __init__(self, agent: Agent, front: Plain | Terminal) -> None:
        self.agent, self.front, self.warmed = agent, front, False
        self.commands: dict[str, tuple[Callable[[str], object], str, str]] = {
            "/models": (self.models, "[NAME | --default]", "list profiles, select one, or make this your default"),
            "/model": (self.model, "[QUERY]", "search the server's models and pick one for this session"),
            "/clear": (self.clear, "", "forget the conversation and the prompt history"),
            "/cost": (self.cost, "", "show tokens and cost so far"),
            "/help": (self.help, "", "show commands and keys"),
            "/exit": (self.exit, "", "quit"),
        }
        path = agent.places.project / ".codehamr" / "history"
        saved = json_lines(path) if resolved(path) == path else ()
        self.history = [entry for entry in saved if isinstance(entry, str)]
        if isinstance(front, Terminal):
            front.editor.history, front.completions, front.on_typing = self.history, self.completions, self.warm

    def say(self, text: str) -> None:
        self.front.emit("info", text=text)

    def run(self, prompt: str) -> None:
        self.say(f"codehamr {VERSION} in {self.agent.places.project}; /help lists commands and keys")
        if self.agent.session.steps:
            last = next(step for step in self.agent.session.steps[::-1] if step.author == "user")
            self.say(f"Resumed. The last prompt was: {brief(last.items[0]['content'])}")
        self.guarded(lambda: self.probe(offer_help=True))
        if prompt:
            self.say(f"> {prompt}")
            self.guarded(lambda: self.handle(prompt))
        with contextlib.suppress(EOFError):
            cancelled = False
            while True:
                try:
                    line, cancelled = self.front.read_prompt(), False
                    self.guarded(functools.partial(self.handle, line))
                except KeyboardInterrupt:
                    if cancelled and isinstance(self.front, Plain):
                        return
                    cancelled = True
                    self.say("\nCtrl+C again quits" * isinstance(self.front, Plain))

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
        name, _, argument = line.strip().partition(" ")
        if not re.fullmatch(r"/[a-z]+", name):
            self.warmed = True
            self.agent.turn(line)
        elif name not in self.commands:
            raise Failure(f"There is no command {name}. Commands: {', '.join(self.commands)}.")
        else:
            self.guarded(self.reload)
            self.commands[name][0](argument.strip())

    def reload(self) -> None:
        """A profile that was edited takes effect at once. If the file is broken, the running settings stay."""
        agent, name = self.agent, self.agent.client.profile.name
        old, agent.config = agent.config.profiles.get(name), Config(agent.places)
        if agent.config.profiles.get(name, old) != old:
            agent.use(name)
            self.show_status()

    def completions(self, text: str) -> list[str]:
        if not text.startswith("/"):
            return []
        profiles = [f"/models {name}" for name in (*self.agent.config.profiles, "--default")]
        models = [f"/model {name}" for name in self.agent.client.models]
        return [choice for choice in (profiles + models if " " in text else self.commands) if choice.startswith(text)]

    def show_status(self) -> None:
        agent, client = self.agent, self.agent.client
        used = agent.tokens(agent.session.steps) if agent.session.steps else 0
        self.front.emit(
            "status", model=client.profile.model, used=used, window=client.window, cost=agent.session.totals["cost"]
        )

    def warm(self) -> None:
        """While the user types a first prompt, a local server reads everything that will come before it."""
        agent, client = self.agent, self.agent.client

        def prefill() -> None:
            with contextlib.suppress(Failure):
                client.survey(lambda kind, **event: agent.emit(kind, **event) if kind == "notice" else None)
                fits = sum(step.weight for step in agent.session.steps) < agent.budget()
                client.touch(agent.fields, agent.session.items(client.identity) if fits else [])

        if not self.warmed and not client.profile.key:
            self.warmed = True
            background(prefill)

    def probe(self, offer_help: bool = False) -> None:
        """Tries the profile in the background. Trouble that shows within a second can be put right with the user."""
        client, outcome = self.agent.client, list[ServerError]()

        def attempt() -> None:
            try:
                client.touch({}, []) if client.profile.key else client.list_models()
            except ServerError as error:
                outcome.extend([error] if client.profile.key or error.status in (0, 401, 403) else [])

        def report() -> None:
            thread.join()
            if outcome:
                self.front.emit("notice", text=client.advice(outcome[0]))
            elif client.lacks_model:
                cure = (
                    "Pick one of its own with /model." if client.models else f"Try: ollama pull {client.profile.model}"
                )
                self.front.emit("notice", text=f"The server at {client.root} has no {client.profile.model}. {cure}")

        self.show_status()
        (thread := background(attempt)).join(0 if client.profile.key else 1)
        if thread.is_alive() or client.profile.key or not (offer_help and sys.stdin.isatty()):
            background(report).join(0.01)
        elif client.lacks_model and client.models:
            self.offer_models()
        else:
            report()
            if outcome and not outcome[0].status:
                self.offer_servers()

    def choose(self, names: list[str], query: str = "") -> str:
        """One of `names`, by search and number; "" if the user chooses none."""
        while True:
            found = [name for name in names if all(word in name.lower() for word in query.lower().split())]
            if query in names or (query and len(found) == 1):
                return query if query in names else found[0]
            rows = [f"{number:>3}  {name}" for number, name in enumerate(found[:20], 1)] or [
                f"No model matches '{query}'."
            ]
            self.say("\n".join(rows + [f"     … and {len(found) - 20} more"] * (len(found) > 20)))
            query = self.front.ask("Which model? Type its number, or words to search; Enter alone picks none:")
            if not query or (query.isdecimal() and 0 < int(query[:9]) <= len(found[:20])):
                return query and found[int(query) - 1]

    def offer_models(self) -> None:
        agent, profile = self.agent, self.agent.client.profile
        self.say(f"The server at {agent.client.root} has no {profile.model}. It has:")
        if model := self.choose(agent.client.models):
            if not agent.options.model:
                self.guarded(
                    lambda: self.save(agent.config.source(profile.name), ["models", profile.name, "llm"], model)
                )
            self.switch(profile.name, model)

    def offer_servers(self) -> None:
        agent = self.agent
        self.say(
            f"  1  Try again. To get a server: install Ollama, run `ollama serve`, then `ollama pull {agent.client.profile.model}`"
        )
        self.say(
            "  2  Use OpenRouter, with an API key\n  3  Use a server at another address (llama.cpp, LM Studio, vLLM)"
        )
        choice = self.front.ask("Type a number; Enter alone skips this:")
        if choice == "1":
            self.probe(offer_help=True)
        if choice not in ("2", "3"):
            return
        if choice == "3":
            name, fields = "server", {"url": self.front.ask("Its address, such as http://localhost:8080:"), "key": ""}
        else:
            key = "${OPENROUTER_API_KEY}" if os.environ.get("OPENROUTER_API_KEY") else ""
            key = key or self.front.ask("Your OpenRouter key (hidden):", secret=True)
            name, fields = "openrouter", {"url": OPENROUTER_URL, "key": key}
        trial = Config(agent.places)
        trial.profiles = {name: {"llm": "none", **fields}}
        client = Client(trial.profile(name, None))
        try:
            client.list_models()
        except ServerError as error:
            self.front.emit("notice", text=client.advice(error))
            return self.offer_servers()
        if model := self.choose(client.models):
            agent.url = ""
            self.switch(self.make_default(name, {"llm": model, **fields}))

    def save(self, path: Path, keys: list[str], value: Any) -> None:
        self.agent.config.save(path, keys, value)
        self.agent.config = Config(self.agent.places)

    def make_default(self, name: str, fields: Json) -> str:
        """Saves a profile in the user's folder and makes it active there and here. A different one is never replaced."""
        config, places = self.agent.config, self.agent.places
        layers = {
            places.user_config: config.user.get("models", {}),
            places.project_config: config.project.get("models", {}),
        }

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
            self.make_default(profile.name, config.profiles.get(profile.name, {}) | {"llm": profile.model})
        elif argument:
            self.switch(argument)
            has_own = self.agent.places.project_config.exists()
            self.save(
                self.agent.places.project_config if has_own else self.agent.places.user_config, ["active"], argument
            )
        else:
            width = max(map(len, config.profiles), default=0)
            for name, fields in config.profiles.items():
                self.say(
                    f"{'*' if name == profile.name else ' '} {name:{width}}  {fields.get('llm')}  {fields.get('url')}"
                )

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
        self.agent.session.record({"type": "cleared"})  # so that --resume does not bring the old conversation back
        self.history.clear()
        self.show_status()
        self.say("The conversation and the prompt history are cleared.")
        write_whole(self.agent.places.own("history"), b"", 0o600)

    def cost(self, _: str) -> None:
        totals = self.agent.session.totals
        billed = f"{dollars(totals['cost'])} billed" if totals["cost"] else "the server has reported no cost"
        self.say(f"{totals['input_tokens']:,} tokens in, {totals['output_tokens']:,} out; {billed}.")

    def help(self, _: str) -> None:
        rows = [f"{f'{name} {usage}':28}{purpose}" for name, (_, usage, purpose) in self.commands.items()]
        self.say("\n".join([*rows, KEY_HELP]))

    def exit(self, _: str) -> NoReturn:
        raise EOFError


# ━━ 17 Updates ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# Only --update changes the program, and only to a file whose sum matches and which has shown that it runs.

FROZEN = getattr(sys, "frozen", False)


def binary_name(system: str, machine: str) -> str:
    """A release's asset, from what platform.system() and platform.machine() say."""
    system = {"darwin": "macos"}.get(system.lower(), system.lower())
    machine = {"x86_64": "amd64", "aarch64": "arm64"}.get(machine.lower(), machine.lower())
    return f"codehamr-{system}-{machine}" + ".exe" * (system == "windows")


def release_file(name: str) -> bytes:
    if not (location := os.environ.get("CODEHAMR_RELEASES_URL") or RELEASES_URL):
        raise Failure(
            "This build knows no release location. Update it the way you got it, or set CODEHAMR_RELEASES_URL."
        )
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
            write_whole(cache, cache.read_bytes() if cache.exists() else b"")  # a failed look counts for the day too
            write_whole(cache, release_file("VERSION")[:100])
        if version := newer(cache.read_bytes()):
            emit("notice", text=f"codehamr {version} is out. Get it with: codehamr --update")


def update() -> str:
    import hashlib
    import platform

    program = resolved(Path(sys.executable if FROZEN else sys.argv[0]))
    if not FROZEN and "_bootstrap" not in sys.modules and __name__ != "__main__":  # shiv's module marks the zipapp
        raise Failure("This copy was installed by pip or a similar tool. Update it with that tool.")
    if not (version := newer(release_file("VERSION"))):
        return f"codehamr {VERSION} stays: the latest release is not newer."
    name = "codehamr.py" if __name__ == "__main__" else "codehamr.pyz"
    name = binary_name(platform.system(), platform.machine()) if FROZEN else name
    sums, data = release_file("SHA256SUMS").decode(errors="replace"), release_file(name)
    if not re.search(rf"(?m)^{hashlib.sha256(data).hexdigest()} [ *]{re.escape(name)}\s*$", sums):
        raise Failure(f"The download of {name} is cut or altered: its SHA-256 sum is wrong. Nothing was changed.")
    trial, aside = (program.with_name(form.format(program.name, os.getpid())) for form in (".{1}-{0}", "{0}.{1}.old"))
    try:
        write_whole(trial, data)
        trial.chmod(stat.S_IMODE(program.stat().st_mode))
        said = spawn([*[sys.executable] * (not FROZEN), str(trial), "--version"], program.parent).communicate()[0]
        if said.split() != [b"codehamr", version.encode()]:
            raise Failure(f"The new {name} does not run here as version {version}. Nothing was changed.")
        if sys.platform == "win32":  # a running program can be renamed, but not replaced
            program.replace(aside)
        trial.replace(program)
    except OSError as error:
        raise Failure(
            f"Cannot put the new version in {program.parent}: {error.strerror}. Nothing was changed."
        ) from None
    finally:
        if not program.exists():
            aside.replace(program)
        for leftover in (trial, *program.parent.glob(f"{program.name}.*[0-9].old")):
            with contextlib.suppress(OSError):
                leftover.unlink()
    return f"Updated {program} from {VERSION} to {version}."


# ━━ 18 Main ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━
# Arguments, signals, the headless front end and the exit status.

EXIT_STATUS = {"verified": 0, "unchanged": 0, "error": 1, "unverified": 3, "cancelled": 130}
LATE_IMPORTS = "difflib shutil subprocess traceback getpass urllib.request encodings.idna encodings.utf_8_sig"


class Headless:
    """Stdout holds the final reply alone, or one JSON event a line."""

    def __init__(self, as_json: bool) -> None:
        self.as_json, self.reply, self.delivered = as_json, "", True

    def emit(self, kind: str, **event: Any) -> None:
        if kind in DELTAS.values() or kind in ("phase", "output"):
            return
        self.reply = event["text"] if kind == "reply" else self.reply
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

    parser = argparse.ArgumentParser(
        "codehamr", description=(__doc__ or "").partition("\n")[0][10:], allow_abbrev=False
    )
    parser.error = refuse  # type: ignore[method-assign,assignment]
    add, either = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("prompt", nargs="*", metavar="PROMPT", help="the first prompt")
    add("-p", "--print", action="store_true", help="run one turn and exit; piped input is added to the prompt")
    add("--json", action="store_true", help="with -p: print one JSON event a line, the verdict last")
    add("--check", default="", metavar="CMD", help='the command that defines "done"')
    add(
        "--model",
        default=os.environ.get("CODEHAMR_MODEL", ""),
        metavar="NAME",
        help="a profile or a model, for this run",
    )
    add("--resume", action="store_true", help="continue this project's most recent session")
    either("--yolo", action="store_true", help="approve everything")
    either("--readonly", action="store_true", help="allow only reading")
    add("--max-steps", type=int, default=300, metavar="N", help="stop a turn after N steps (300)")
    add("--update", action="store_true", help="replace this program with the latest release")
    add("--version", action="version", version=f"codehamr {VERSION}")
    options = parser.parse_args()
    options.prompt = " ".join(options.prompt)
    options.yolo |= os.environ.get("CODEHAMR_YOLO") == "1" and not options.readonly
    if options.print and sys.stdin and not sys.stdin.isatty():
        piped = sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1)
        if len(piped) > MAX_PROMPT_BYTES:
            raise Failure(f"The piped input is over the limit of {MAX_PROMPT_BYTES // MIB} MiB. Name a file instead.")
        options.prompt = f"{options.prompt}\n\n{piped.decode('utf-8-sig', 'replace')}".strip("\n")
    for wrong, problem in (
        (options.json and not options.print, "--json needs -p"),
        (options.print and not options.prompt.strip(), "-p needs a prompt, as an argument or piped in"),
        (options.max_steps < 1, "--max-steps must be at least 1"),
    ):
        if wrong:
            refuse(problem)
    return options


def prepare_process() -> None:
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
    with front if isinstance(front, Terminal) else contextlib.nullcontext():
        agent = start_agent(options, front)
        if RELEASES_URL and os.environ.get("CODEHAMR_NO_UPDATE_CHECK") != "1":
            background(lambda: announce_update(agent.places, front.emit))
        Conversation(agent, front).run(options.prompt)
        if agent.session.path and agent.session.steps:
            front.emit("info", text="Continue this session with: codehamr --resume")


def handle_signals(interactive: bool) -> None:
    last = 0.0

    def stop(number: int, _: object) -> None:
        nonlocal last
        if interactive and number != signal.SIGINT:
            raise SystemExit(128 + number)
        if time.monotonic() > last + 0.1:  # a frozen build gets each Ctrl+C twice
            last = time.monotonic()
            raise KeyboardInterrupt

    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and (name == "SIGINT" or signal.getsignal(getattr(signal, name)) != signal.SIG_IGN):
            signal.signal(getattr(signal, name), stop)


def run(headless: Headless) -> int:
    try:
        options = parse_arguments()
        handle_signals(interactive=not options.print)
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
        ending = verdict(
            "error", cause(error) if isinstance(error, (Failure, OSError)) else f"A bug in codehamr: {error!r}"
        )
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
