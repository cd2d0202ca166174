"""What was saved loads again as it was, after any exit."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from project import ANSWER, GIVE_UP, wait_until
from server import Reply, bash, flat, frames, read, say, think

SAVED = Path(__file__).parent.parent / "saved"


def files(project):
    return sorted(project.dir.glob(".codehamr/sessions/*.jsonl"), key=lambda path: path.stat().st_mtime_ns)


def resume(project, prompt="Go on."):
    result = project.run(ANSWER, flags="--yolo --json -p --resume", prompt=prompt)
    assert result.code == 0, result
    return project.server.requests[-1]


def prompts(request):
    return [item["content"] for item in request["input"] if item.get("role") == "user"]


def test_a_session_file_is_private_and_starts_with_its_format(project):
    project.run(read("."), ANSWER)
    [file] = files(project)
    records = [json.loads(line) for line in file.read_text().splitlines()]
    assert (records[0]["format"], records[-1]["type"], file.stat().st_mode & 0o077) == (1, "verdict", 0)
    assert project.sh("git status --porcelain") == ""


def test_resuming_again_and_again_only_adds_to_the_request(project, server):
    project.run([think("hm"), say("Größe\u2028大小"), read("shop.py")], ANSWER, prompt="one")
    requests = [server.requests[-1], resume(project, "two"), resume(project, "three")]
    assert prompts(requests[-1]) == ["one", "two", "three"]
    assert all(flat(new).startswith(flat(old)) for old, new in zip(requests, requests[1:]))


def test_the_most_recent_session_is_resumed_and_a_plain_start_is_fresh(project, server):
    project.run(ANSWER, prompt="old")
    os.utime(files(project)[0], (1, 1))
    project.run(ANSWER, prompt="new")
    project.run(flags="", prompt="", typed="")
    assert prompts(resume(project)) == ["new", "Go on."]


def test_a_shrunk_conversation_resumes_as_it_was_sent(project, server):
    project.configure(context_size=4096)
    project.put("long", "a line of plain words\n" * 2000)
    pages = iter(range(1, 2000, 100))

    def until_shrunk(request):
        return read("long", offset=next(pages)) if "dropped" not in flat(request) else ANSWER

    project.run(until_shrunk)
    before = server.requests[-1]
    assert flat(resume(project)).startswith(flat(before))


def test_totals_are_resumed_and_the_verdict_counts_its_own_turn(project):
    billed = Reply(frames(ANSWER, input_tokens=400, output_tokens=7, cost=0.25))
    project.run(billed)
    assert project.run(billed, flags="--json -p --resume").verdict["cost"] == 0.25
    shown = project.run(flags="--resume", prompt="", typed="/cost\n").out
    assert "800" in shown
    assert "$0.50" in shown


def test_nothing_to_resume_is_said(project, server):
    result = project.run(flags="--json -p --resume")
    assert (result.code, server.requests) == (1, [])
    assert "no session" in result.verdict["reason"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stop_in_the_first_of_two_calls_marks_both_and_reruns_nothing(project, number):
    waiting = "echo x >> ../runs; while [ ! -e ../release ]; do sleep 0.05; done"
    with project.start([bash(waiting), bash("touch second")], stdout=subprocess.DEVNULL) as process:
        try:
            wait_until((project.base / "runs").exists)
            process.send_signal(number)
            assert process.wait(30) in (130, -signal.SIGKILL)
        finally:
            project.put("../release", "")
    before = resume(project)
    assert ["interrupted" in text for text in project.results] == [True, True]
    assert (project.get("../runs"), (project.dir / "second").exists()) == (b"x\n", False)
    assert flat(resume(project)).startswith(flat(before))


def test_a_half_written_last_record_costs_only_itself(project):
    project.run(read("shop.py"), say("the last words"), prompt="one")
    [file] = files(project)
    file.write_bytes(file.read_bytes().partition(b"last words")[0])
    resume(project, "two")
    assert prompts(resume(project, "three")) == ["one", "two", "three"]
    assert "price + count" in project.results[0]


def test_any_one_damaged_record_still_gives_a_request_that_servers_accept(project):
    project.run(ANSWER, prompt="one")
    project.run([read("."), read("shop.py")], read("x"), ANSWER, flags="-p --resume", prompt="two")
    lines = files(project)[-1].read_bytes().splitlines(keepends=True)
    for number in range(1, len(lines)):
        project.sh("rm .codehamr/sessions/*")
        project.put(".codehamr/sessions/a.jsonl", b"".join([*lines[:number], b'{"\0\xff\n', *lines[number + 1 :]]))
        assert len(prompts(resume(project))) >= 2


@pytest.mark.parametrize(
    "record",
    [
        [1],
        {"type": "from a later version"},
        {"type": "usage", "cost": "free"},
        {"type": "step", "author": "user", "items": [{}]},
        {"type": "step", "author": "user", "items": None},
        {"type": "item", "item": "text"},
    ],
    ids=str,
)
def test_a_record_of_the_wrong_shape_is_skipped(project, record):
    project.run(ANSWER, prompt="one")
    with files(project)[0].open("a") as file:
        print(json.dumps(record), file=file)
    assert prompts(resume(project)) == ["one", "Go on."]


def test_a_newer_format_is_refused_and_left_alone(project, server):
    file = project.put(".codehamr/sessions/a.jsonl", '{"type": "session", "format": 2}\n')
    result = project.run(flags="--json -p --resume")
    assert (result.code, server.requests, files(project)) == (1, [], [file])
    assert "newer" in result.verdict["reason"]


def test_a_version_1_session_opens_whole(project, server):
    project.put(".codehamr/sessions/a.jsonl", (SAVED / "session.jsonl").read_bytes())
    shown = project.run(GIVE_UP, flags="--resume", prompt="", typed="/cost\nGo on.\n").out
    request = server.requests[-1]
    assert request["instructions"] == "The instructions as they were."
    assert [item.get("content") or item.get("output") or item["arguments"] for item in request["input"]][:-2] == [
        "What is here?",
        "A shop.",
        "Größe?",
        '{"path": "shop.py"}',
        "1\tdef total(price, count):",
        "[codehamr] Your reply was empty.",
        '{"command": "sleep 99"}',
    ]
    assert "interrupted" in project.results[-1]
    assert "$0.75" in shown


def test_a_version_1_history_opens_whole_and_grows(project):
    history = Path(shutil.copy(SAVED / "history", project.dir / ".codehamr"))
    project.run(ANSWER, flags="", prompt="", typed="Größe?\nnew\n")  # a repeat of the last entry is not added
    assert history.read_text().splitlines() == [*(SAVED / "history").read_text().splitlines(), '"new"']


@pytest.mark.parametrize("fields", [{"key": "${THE_KEY}"}, {"key": ""}], ids=["keyed", "keyless"])
def test_a_version_1_trust_file_opens_whole(project, server, fields):
    project.put("../settings/trusted", (SAVED / "trusted").read_bytes())
    project.env |= {"THE_KEY": "secret", "http_proxy": server.url}
    project.configure(url="http://model.invalid:8000", **fields)
    assert project.run(ANSWER, flags="-p").code == 0


def test_a_session_whose_file_is_cleaned_away_is_saved_again(project, server):
    project.run(read("shop.py"), bash("rm -r .codehamr/sessions"), ANSWER)
    last = server.requests[-1]
    assert flat(resume(project)).startswith(flat(last))
