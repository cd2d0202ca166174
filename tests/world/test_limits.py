"""Input past the stated limits is refused in bounded memory and time."""

import itertools
import os
import resource
import sys

import pytest

import codehamr
from project import ANSWER, GIVE_UP
from server import Reply, edit, frame, read, write

MIB = 1 << 20


def run_capped(project, *steps, **options):
    """With 400 MiB of memory and 10 seconds of processor time."""

    def cap():
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
        if sys.platform == "linux":
            resource.setrlimit(resource.RLIMIT_DATA, (400 * MIB, 400 * MIB))

    result = project.run(*steps, preexec_fn=cap, **options)
    assert result.code >= 0, "it ran out of processor time"
    return result


def sparse(project, name, size=4096 * MIB):
    os.truncate(project.put(name, "text\n" * 2000), size)


def test_a_huge_file_can_be_read_but_not_edited(project):
    sparse(project, "huge")
    run_capped(project, [edit("huge", "a", "b"), write("huge", "b"), read("huge", limit=2)], GIVE_UP)
    assert ["32 MiB" in text for text in project.results] == [True, True, False]
    assert project.results[2].startswith("1\ttext")


def test_a_file_just_under_the_limit_can_be_edited(project):
    project.put("large", ("x" * 79 + "\n") * 400_000 + "the needle\n")
    run_capped(project, [edit("large", old, "the pin") for old in ("the noodle", "the needle")], GIVE_UP)
    assert "400001\tthe needle" in project.results[0]
    assert project.get("large").endswith(b"the pin\n")


@pytest.mark.parametrize("name", [".codehamr/config.yaml", ".env", "AGENTS.md"])
def test_a_huge_settings_file_is_named_with_the_limit(here, name):
    sparse(here, name, MIB)
    with pytest.raises(codehamr.Failure, match=f"{name}.*256 KiB"):
        codehamr.Places().read(here.dir / name)


def doubling(first, twice):
    return "".join([f"      a0: &a0 {first}\n", *(f"      a{n + 1}: &a{n + 1} {twice(f'*a{n}')}\n" for n in range(40))])


BOMBS = {
    "aliases": doubling("[x]", lambda alias: f"[{alias}, {alias}]"),
    "merges": doubling("{x: 1}", lambda alias: f"{{<<: [{alias}, {alias}]}}"),
    "a long text, many times": f"      a: &a {'x' * 100_000}\n      b: [{'*a, ' * 5000}]\n",
    "a circle": "      a: &a [*a]\n",
    "nesting": f"      a: {'[' * 100_000}\n",
}


@pytest.mark.parametrize("extra", BOMBS.values(), ids=BOMBS)
def test_a_small_config_that_expands_without_end_is_refused(project, server, extra):
    project.put(".codehamr/config.yaml", f"models:\n  local:\n    llm: a\n    url: {server.url}\n    extra:\n{extra}")
    result = run_capped(project)
    assert (result.code, server.hits) == (1, [])
    assert "config.yaml" in result.verdict["reason"]


def test_endless_piped_input_is_refused(project):
    with open("/dev/zero", "rb") as endless:
        result = run_capped(project, stdin=endless)
    assert result.code == 1
    assert "16 MiB" in result.verdict["reason"]


def test_a_prompt_just_under_the_limit_is_refused_for_the_window(project, server):
    result = run_capped(project, typed="word " * (3 * MIB), flags="-p")
    assert (result.code, server.requests) == (1, [])
    assert "65,536" in result.err


def test_an_endless_stream_event_is_refused(project):
    result = run_capped(project, Reply(itertools.chain([b"data: "], itertools.repeat(b"x" * 65_536))))
    assert result.code == 1
    assert "16 MiB" in result.verdict["reason"]


def test_an_endless_stream_of_items_is_cut(project):
    item = frame({"type": "response.output_item.done", "item": write("made", "x" * 60_000)})
    result = run_capped(project, Reply(itertools.repeat(item)), ANSWER)
    assert result.verdict["changed"] == []


def test_an_endless_model_list_is_given_up(project, server):
    server.pages["/v1/models"] = Reply(itertools.repeat(b" " * 65_536))
    assert run_capped(project, ANSWER).code == 0
