"""A seeded mutation fuzzer for the program's parsers. It is not part of the test suite, and needs a Unix.

    python tests/support/fuzz.py [TARGET] [SECONDS] [SEED]

TARGET is one of those in `TARGETS`, or "all". A finding is an exception other than `Failure`, or an input that takes
more than a second of processor time. Some inputs repeat a piece up to the target's size, so quadratic work shows too.
"""

import contextlib
import json
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import codehamr
from server import bash, frames, say, think

CAPTURES = Path(__file__).parent.parent / "captures"
RUNNERS = CAPTURES.with_name("runners")
PIECES = [
    *"\0\t\n\r\x1b \"'`\\$&|;:#=<>()[]{}*!-.,0é大\ufeff\u2028\x85\udc80²٣",
    "null",
    "true",
    "1e999",
    "[]",
    "{}",
    "9" * 30,
]
CALL = '{"name": "edit_file", "arguments": {"path": "a", "old_string": "b", "new_string": "c"}}'


def stream(text):
    data = text.encode(errors="surrogateescape")
    response = codehamr.Response(10**6, codehamr.ignore)
    size = len(data) % 500 + 1
    for at in range(0, len(data), size):
        response.take(data[at : at + size])
    response.require_end()
    json.dumps([response.cost(), response.tokens("input")], allow_nan=False)
    said = codehamr.understood(response, set())
    codehamr.Step("model", said.items)


def calls(text):
    taken = set()
    for item in [*codehamr.split_printed_calls(text)[1], {"name": "read_file", "arguments": text}]:
        assert isinstance(json.loads(codehamr.repair_call(item, taken).item["arguments"]), dict)


def slip(text):
    words = codehamr.without_thoughts(codehamr.without_repetition(text) if len(text) % 2 else text)
    codehamr.slip_in(codehamr.Said([], words, [], cut=False, thought=False, printed=False))


def command(text):
    assert all(command.words for command in codehamr.commands_in(text))
    codehamr.check_in(text, codehamr.Ran("1 passed in 0.1s", 0, [1, 0], None, 0), "/project")


def grants(text):
    """Nothing is run. The folder is no repository, so git is not asked either."""
    assert all(codehamr.grants_for(text, codehamr.Places()))


def summary(text):
    found = codehamr.summary_of(text)
    assert not found or min(found.passed, found.failed, found.skipped) >= 0


def receipt(text):
    output = "collected 3 items\n3 passed in 0.01s\nOK\n[exit status 0]"
    codehamr.excuse_in(text)
    for offer in codehamr.offers_in(text):
        for reading in codehamr.readings(offer, "pytest -q"):
            assert codehamr.quoted_line(reading, output) in ["", *output.split("\n")]


def keys(text):
    keyboard = codehamr.Keyboard(lambda _: None)
    size = len(text) % 4096 // 2 + 1
    for at in range(0, len(text), size):
        list(keyboard.feed(text[at : at + size]))


def duration(text):
    assert 0 <= codehamr.parse_duration(text) < float("inf")


def config(text):
    json.dumps(codehamr.parse_config(text, Path("config.yaml")))


TARGETS = {  # the function, the length of the longest input, and samples
    "stream": (
        stream,
        500_000,
        [path.read_text("utf-8").partition("\n\n")[2] for path in sorted(CAPTURES.glob("*cut*.http"))]
        + [b"".join(frames(think("a"), say("b"), bash("c"), input_tokens=1, cost=0.5, is_byok=True)).decode()]
        + ['data: {"type": "response.done", "response": {"output": [{"type": "message", "content": "a"}]}}\n']
        + ['data: {"type": "response.output_item.done", "item": {"type": "message"}}\ndata: {"type": "response.done"}']
        + ['data: {"type": "response.failed", "response": {"error": {"code": 429, "message": "a"}}}\n'],
    ),
    "calls": (
        calls,
        100_000,
        [
            f"Words.\n```\ncode\n```\n<tool_call>[{CALL}]</tool_call>\n{CALL}",
            "<tool_call>\n<function=bash>\n<parameter=cmd>\nls\n</parameter>\n<parameter=timeout>5</parameter></function>",
            '{"arguments": "{\\"file\\": \\"a\\"}", "path": "\\ud83d", "offset": "3", "limit": [1.5]}',
        ],
    ),
    "slip": (
        slip,
        100_000,
        [
            "<think>\nhm\n</think>\nIt fails. Now I'll fix it, if you like:\n```bash\nmake\n```",
            f"> <tool_call>{CALL}\n    `[TOOL_CALLS]bash[ARGS]{{}}`\n~~~\n<|tool_call>call:bash{{}}",
            '<invoke name="bash">\n[read_file(path="a")] to=functions.bash\nAction: bash\nUnverified: let me know.',
        ],
    ),
    "summary": (summary, 40_000, [path.read_text("utf-8") for path in sorted(RUNNERS.glob("*.txt"))]),
    "receipt": (
        receipt,
        100_000,
        [
            "Fixed. **Receipt:** `3 passed in 0.01s` (all of them) ✅\nUnverified: none",
            "## Receipt\n```text\n$ pytest -q\n...\n3 passed in 0.01s\n```",
            'receipt (pytest): $ pytest -q\n- Output: "OK"\n_Unverified_: pytest -q → no database',
        ],
    ),
    "grants": (
        grants,
        20_000,
        [
            "cd src && grep -rn --include=*.py 'a b' . 2>/dev/null | head -5; ls -la ..",
            'python3 -m pytest -q -k "a or b" src/a.py::test[1] --tb=short 2>&1 | tail -n 3',
            "sed -n '1,5p;/a/,+2p' src/a.py || find . -name a\\* -type f\ngit log -p -3 -- .env",
            "go test -run A ./... && npm test -- -t a | sort -k 2 | uniq -c; cat .env > $(b)",
        ],
    ),
    "keys": (keys, 100_000, ["ab\x1b[A\x1bOH\x1b[1;5D\x1bb\x7f\x03\r", "\x1b[200~one\r\ntwo\x1b[201~\x1b\r\x1b[3~"]),
    "dotenv": (codehamr.parse_dotenv, 262_144, ["# a\nexport A = b # c\r\nB=\"d\ne\"\n  C='f'\nD=\n"]),
    "duration": (duration, 100_000, ["90", "1h30m", "1500ms", ".5s", " 1.5µs "]),
    "config": (
        config,
        10_000,  # PyYAML itself needs seconds for the largest file allowed
        [
            "active: a\nlogging: yes\ncheck: |\n  make\nmodels:\n  a: &a\n    llm: 'b'\n    context_size: 32,768\n",
            "models:\n  a: &a {url: u, extra: {b: [1, 0x1, 1:30, !!int 2, !!bool no, !!timestamp 2027-01-01]}}\n",
            "---\nmodels:\n  a: &a\n    max_tokens: 1_000\n    extra: &b\n      ? c\n      : ~\n  b:\n    <<: [*a]\n",
        ],
    ),
    "command": (
        command,
        64_000,  # about what the output cap allows
        [
            "A=1 timeout 5 env -i uv run python3 -B -m pytest -q 2>&1 > log",
            """bash -lc 'if make test; then echo "$(date)" `id`; fi | tail -3'""",
            "python3 - <<'END'\nopen('a', 'w').write(\"b\")  # c\nEND",
            "node -e \"console.log(require('fs'))\"",
            "/usr/bin/sed -i s/a/b/ c",
            "npm -s run lint --version",
            "docker exec -i node sh -e -c 'perl -we print < a | php -r b' <<END\nc\nEND",
        ],
    ),
}


class Hang(BaseException):
    pass


def hang(*_):
    raise Hang


def mutated(chance, samples, longest):
    text = chance.choice(samples)
    for _ in range(chance.randint(1, 5)):
        start = chance.randint(0, len(text))
        stop = start + int(30 ** chance.random()) - 1
        donor = chance.choice(samples)
        graft = donor[(at := chance.randrange(len(donor))) : at + int(120 ** chance.random())]
        text = text[:start] + chance.choice(["", chance.choice(PIECES), graft, text[start:stop] * 2]) + text[stop:]
    if chance.random() < 0.01:
        start = chance.randint(0, len(text))
        piece = chance.choice([text[start : start + int(120 ** chance.random())] or " ", chance.choice(PIECES)])
        count = max(longest - len(text), 0) // len(piece)
        text = text[:start] + piece * chance.choice([count, min(count, 990)]) + text[start:]
    return text


def fuzz(name, seconds, seed):
    """Returns the number of findings, of which one is printed for each place in the code."""
    target, longest, samples = TARGETS[name]
    chance, deadline, runs, found = random.Random(seed), time.monotonic() + seconds, 0, set()
    while time.monotonic() < deadline:
        text, runs = mutated(chance, samples, longest), runs + 1
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, 1)
            with contextlib.suppress(codehamr.Failure):
                target(text)
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        except (Exception, Hang) as error:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            trace = traceback.extract_tb(error.__traceback__)
            frame = ([frame for frame in trace if frame.filename == codehamr.__file__] or trace)[-1]
            if (place := f"{type(error).__name__} in {frame.name}, line {frame.lineno}") not in found:
                found.add(place)
                shown = text if len(text) < 500 else f"{text[:300]} … {text[-150:]}"
                print(
                    f"{name}, input {runs}: {place}: {str(error)[:100]}\n  {len(text)} characters: {shown!a}",
                    flush=True,
                )
    print(f"{name}: {runs:,} executions in {seconds:g} s with seed {seed}, {len(found)} findings", flush=True)
    return len(found)


def main(target="all", seconds="120", seed="1"):
    if target not in ("all", *TARGETS):
        sys.exit(f"The targets are: all, {', '.join(TARGETS)}")
    signal.signal(signal.SIGVTALRM, hang)
    with tempfile.TemporaryDirectory() as folder:  # the project whose paths `grants` judges
        os.environ["CODEHAMR_HOME"] = os.path.join(folder, "settings")
        os.chdir(folder)
        os.mkdir("src")
        Path("src/a.py").touch()
        Path(".env").touch()
        names = [name for name in TARGETS if target in ("all", name)]
        return int(sum(fuzz(name, float(seconds), int(seed)) for name in names) > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
