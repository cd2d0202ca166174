"""Rules that hold for any input, tried on many seeded ones. A failure names the seed that repeats it."""

import json
import random
import string
import textwrap

import pytest
import yaml

from codehamr import (
    Config,
    Failure,
    Places,
    Response,
    Step,
    ignore,
    latest_prompt,
    parse_duration,
    planned_text,
    repair_call,
    shrunk,
    split_printed_calls,
    weight_of,
    wire_items,
)
from server import call, frames, objection, say, think

AWKWARD = [*"ab 1\n\t\"\\'{}<>:#", "é", "大", "🔨", "\u2028", "\x85", "\r\n", "data: ", "\n\n"]


def seeds(count):
    return ((seed, random.Random(seed)) for seed in range(count))


def text(chance, most, alphabet=AWKWARD):
    return "".join(chance.choices(alphabet, k=chance.randint(0, most)))


def test_a_stream_gives_the_same_reply_wherever_it_is_cut():
    for seed, chance in seeds(100):
        words, commands = text(chance, 60), [text(chance, 30) for _ in range(chance.randrange(3))]
        items = [think(text(chance, 30)), say(words), *(call("bash", command=command) for command in commands)]
        events = [json.loads(piece.partition(b"data: ")[2]) for piece in frames(*items, output_tokens=seed)]
        end = chance.choice(["\n\n", "\r\n\r\n", "\n\n: alive\n\n"])
        data = "".join(f"data: {json.dumps(event, ensure_ascii=False)}{end}" for event in events).encode()
        cuts = sorted(chance.sample(range(len(data)), chance.choice([0, 3, 100, len(data)])))
        pieces = [data[start:stop] for start, stop in zip([0, *cuts], [*cuts, None])]
        reply = Response(10**6, ignore)
        for piece in pieces:
            reply.take(piece)
        assert (reply.ended, reply.cut) == (True, False), seed
        assert ("".join(reply.deltas), reply.tokens("output")) == (words, seed), seed
        assert [json.loads(item["arguments"])["command"] for item in reply.of("function_call")] == commands, seed


def test_arguments_that_stop_early_are_never_completed():
    for seed, chance in seeds(100):
        arguments = {"path": "a", "content": text(chance, 20)}
        whole = json.dumps(arguments)
        assert repair_call(call("write_file", raw=whole), set()).arguments == arguments, seed
        for length in range(len(whole)):
            repaired = repair_call(call("write_file", raw=whole[:length]), set())
            assert repaired.error, seed
            assert json.loads(repaired.item["arguments"]) == {}, seed


def test_a_printed_call_keeps_its_content_and_a_cut_one_is_no_call():
    for seed, chance in seeds(300):
        content = text(chance, 30, [*AWKWARD, "```", "<tool_call>"])
        as_json = json.dumps({"name": "write_file", "arguments": {"path": "a", "content": content}})
        fields = f"<parameter=path>\na\n</parameter>\n<parameter=content>\n{content}\n</parameter>"
        for printed in (f"<tool_call>{as_json}", f"<function=write_file>\n{fields}\n</function>"):
            words, [found] = split_printed_calls(f"Writing.\n{printed}")
            assert (words, repair_call(found, set()).arguments) == ("Writing.", {"path": "a", "content": content}), seed
            assert not split_printed_calls(printed[: chance.randrange(len(printed))])[1], seed


def filler(chance, most):
    return chance.choice(["word ", "12345", "大小", '\n"']) * int(most ** chance.random())


def user(author, words):
    return Step(author, [{"type": "message", "role": "user", "content": words}])


def next_steps(chance, name):
    """What may be added before the next request: calls, an answer and what follows it, or a cut and a new prompt."""
    prompt = user("user", f"Prompt {name}: {filler(chance, 40)}")
    follower = chance.choice([prompt, user("codehamr", filler(chance, 2000))])
    items = [think(filler(chance, 2000))] * chance.randrange(2)
    luck = chance.random()
    if luck < 0.1:
        return [follower]
    if luck < 0.35:
        answer = {"type": "message", "role": "assistant", "content": filler(chance, 2000)}
        return [Step("model", [*items, answer]), follower]
    ids = [f"{name}.{number}" for number in range(chance.choice([1, 1, 2, 30]))]
    items += [{**call("write_file", path="a", content=filler(chance, 2000)), "call_id": each} for each in ids]
    items += [{"type": "function_call_output", "call_id": each, "output": filler(chance, 2000)} for each in ids]
    return [Step("model", items[:-1]), prompt] if luck < 0.45 else [Step("model", items)]


def test_a_shrink_fits_keeps_the_prompt_with_its_steering_and_gives_a_request_that_servers_accept():
    for seed, chance in seeds(40):
        budget = 700 * 40 ** chance.random()
        steps = [user("user", "The first task.")]
        due = ["The first task."]
        for number in range(25):
            steps += next_steps(chance, number)
            if steps[-1].author == "user":
                due = [steps[-1].items[0]["content"]]
            elif chance.random() < 0.2:
                due.append(f"Steering {number}.")
                latest_prompt(steps).steering.append(due[-1])
            if weight_of(steps) > budget:
                steps = shrunk(steps, budget)
                assert all(words in latest_prompt(steps).items[0]["content"] for words in due), seed
            assert weight_of(steps) <= budget, seed
            assert objection({"input": wire_items(steps, "model")}) is None, seed


def as_a_model_quotes(chance, lines):
    """The lines with some of the slips that models make."""
    if chance.random() < 0.5:
        lines = [line.rstrip() for line in lines]
    if chance.random() < 0.5:
        lines = [line.replace("\t", "    ") for line in lines]
    if chance.random() < 0.3:
        lines = [line.replace("’", "'") for line in lines]
    if chance.random() < 0.3:
        lines = [f"{number}\t{line}" for number, line in enumerate(lines, 9)]
    return "\n".join(lines)


def test_an_edit_changes_no_byte_outside_its_match():
    for seed, chance in seeds(1000):
        indent, endings = chance.choice(["\t", "  "]), chance.choice([["\n"], ["\r\n"], ["\n", "\r\n"]])
        lines = [
            f"{indent * chance.randrange(3)}line{letter}{text(chance, 4, [*' ’–é=', chr(0xDCE9), chr(0x2028)])}"
            for letter in string.ascii_lowercase[: chance.randint(1, 9)]
        ]
        ends = [chance.choice(endings) for _ in lines[1:]] + [chance.choice([*endings, ""])]
        whole, mark = [line + end for line, end in zip(lines, ends)], chance.choice(["", "\ufeff"])
        first = chance.randrange(len(lines))
        stop = chance.randint(first + 1, len(lines))
        old = as_a_model_quotes(chance, lines[first:stop])
        arguments = {"old_string": old, "new_string": old.replace("line", "LINE")}
        after = planned_text(mark + "".join(whole), arguments)
        head, tail = mark + "".join(whole[:first]), ends[stop - 1] + "".join(whole[stop:])
        assert after.startswith(head), seed
        assert after.endswith(tail), seed
        assert (after.count("LINE"), after.count("\n")) == (stop - first, "".join(whole).count("\n")), seed
        if len(endings) == 1:
            assert after.count("\r") == "".join(whole).count("\r"), seed


def test_an_exact_edit_is_a_plain_replacement_and_an_ambiguous_one_is_refused():
    for seed, chance in seeds(1000):
        before = text(chance, 30, "ab1:\n")
        start = chance.randint(0, len(before))
        old, new = before[start : start + chance.randint(1, 8)], "new" + text(chance, 5, "a \n")
        places = sum(before.startswith(old, at) for at in range(len(before)))
        if old and places == 1:
            assert planned_text(before, {"old_string": old, "new_string": new}) == before.replace(old, new), seed
        elif old:
            with pytest.raises(Failure):
                planned_text(before, {"old_string": old, "new_string": new})


VALUES = ["plain", "qwen3:8b", "org/model", "no", "3.10", "a: b # c", "${KEY}", "größe 大小", "it's", "[x]", "null"]


def config_text(chance):
    step = " " * chance.choice([1, 2, 4])

    def line(depth, key, value=None):
        written = "" if value is None else chance.choice([" {}", " '{}'", '   "{}"']).format(value)
        return f"{step * depth}{key}:{written}{chance.choice(['', '  ', ' # a: note'])}\n{chance.choice(gaps)}"

    gaps, blocks = ["", "", "\n", "# größe\n"], []
    for name in ("one", "two"):
        rows = [line(2, "llm", chance.choice(["old", None])), line(2, "url", "http://h"), line(2, "key", "${KEY}")]
        flow = f"{step}{name}: {{llm: old, url: 'http://h'}}\n"
        blocks.append(flow if chance.random() < 0.2 else line(1, name) + "".join(chance.sample(rows, 3)))
    top = [
        line(0, "models") + "".join(blocks) * (chance.random() < 0.9),
        line(0, "active", chance.choice(["one", None])),
    ]
    top.append("check: |\n  make\n  make test\n")
    whole = textwrap.indent("".join(chance.sample(top, chance.randint(0, 3))), chance.choice(["", "", "  "]))
    whole = chance.choice(["", "---\n", "# top\n"]) + whole
    whole = whole.rstrip("\n") if chance.random() < 0.2 and not whole.endswith("test\n") else whole
    return chance.choice(["", "\ufeff"]) + whole.replace("\n", chance.choice(["\n", "\r\n"]))


def test_saving_the_config_changes_one_value(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CODEHAMR_HOME", str(tmp_path / "settings"))
    config = Config(Places())
    path = config.places.project_config
    for seed, chance in seeds(120):
        before, value = config_text(chance), chance.choice(VALUES)
        changes = [
            (["active"], value),
            (["models", "two", "llm"], value),
            (["models", value], {"llm": value, "url": "u"}),
        ]
        keys, value = chance.choice(changes)
        path.write_bytes(before.encode())
        config.save(path, keys, value)
        after = path.read_bytes().decode()
        wanted = place = yaml.safe_load(before) or {}
        for key in keys[:-1]:
            place[key] = place.get(key) or {}
            place = place[key]
        place[keys[-1]] = value
        assert yaml.safe_load(after) == wanted, seed
        kept = after.lstrip("\ufeff").splitlines()
        assert sum(line not in kept for line in before.lstrip("\ufeff").splitlines()) <= 1, seed
        assert all(after.count(part) >= before.count(part) for part in ("# a: note", "# größe", "${KEY}", "\ufeff")), (
            seed
        )
        assert "\r\n" not in before or after.count("\r\n") == after.count("\n"), seed


def test_a_duration_is_the_sum_of_its_parts():
    units = {"h": 3600, "m": 60, "s": 1, "ms": 0.001}
    for seed, chance in seeds(300):
        parts = [(chance.choice([1, 90, 1500, 0.5]), unit) for unit in chance.sample(list(units), chance.randint(1, 4))]
        written = "".join(f"{number}{unit}" for number, unit in parts)
        assert parse_duration(written) == pytest.approx(sum(number * units[unit] for number, unit in parts)), seed
        assert parse_duration(str(parts[0][0])) == parts[0][0], seed
        assert not any(map(parse_duration, (f"-{written}", f"{written}7", f"{written}x"))), seed
