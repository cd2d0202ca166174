"""What was saved loads again as it was, after any exit."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from codehamr import INTERRUPTED, NO_REPLY, PINNED, UNPINNED, Places, directory_line
from project import ANSWER, GIVE_UP, wait_until
from server import Reply, bash, flat, frames, read, say, think, write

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
    assert (records[0]["format"], records[-1]["type"], file.stat().st_mode & 0o077) == (2, "verdict", 0)
    assert project.sh("git status --porcelain") == ""


def test_resuming_again_and_again_only_adds_to_the_request(local, server):
    local.run([think("hm"), say("Größe\u2028大小"), read("shop.py")], ANSWER, prompt="one")
    requests = [server.requests[-1], resume(local, "two"), resume(local, "three")]
    assert prompts(requests[-1]) == ["one", "two", "three"]
    assert all(flat(new).startswith(flat(old)) for old, new in zip(requests, requests[1:]))


def test_the_most_recent_session_is_resumed_and_a_plain_start_is_fresh(local, server):
    local.run(ANSWER, prompt="old")
    os.utime(files(local)[0], (1, 1))
    local.run(ANSWER, prompt="new")
    local.agent()
    assert prompts(resume(local)) == ["new", "Go on."]


def test_a_shrunk_conversation_resumes_as_it_was_sent(local, server):
    local.configure(context_size=4096)
    local.put("long", "a line of plain words\n" * 2000)
    pages = iter(range(1, 2000, 100))

    def until_shrunk(request):
        return read("long", offset=next(pages)) if "dropped" not in flat(request) else ANSWER

    local.run(until_shrunk)
    before = server.requests[-1]
    assert flat(resume(local)).startswith(flat(before))


def test_totals_are_resumed_and_the_verdict_counts_its_own_turn(project):
    billed = Reply(frames(ANSWER, input_tokens=400, output_tokens=7, cost=0.25))
    project.run(billed)
    assert project.run(billed, flags="--json -p --resume").verdict["cost"] == 0.25
    shown = project.run(flags="--resume", prompt="", typed="/cost\n").out
    assert "800" in shown
    assert "$0.50" in shown


def test_nothing_to_resume_is_said(local, server):
    result = local.run(flags="--json -p --resume")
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


def test_a_half_written_last_record_costs_only_itself(local):
    local.run(read("shop.py"), say("the last words"), prompt="one")
    [file] = files(local)
    file.write_bytes(file.read_bytes().partition(b"last words")[0])
    resume(local, "two")
    assert prompts(resume(local, "three")) == ["one", "two", "three"]
    assert "price + count" in local.results[0]


def test_any_one_damaged_record_still_gives_a_request_that_servers_accept(local):
    local.run(ANSWER, prompt="one")
    local.run([read("."), read("shop.py")], read("x"), ANSWER, flags="-p --resume", prompt="two")
    lines = files(local)[-1].read_bytes().splitlines(keepends=True)
    for number in range(1, len(lines)):
        shutil.rmtree(local.dir / ".codehamr" / "sessions")
        local.put(".codehamr/sessions/a.jsonl", b"".join([*lines[:number], b'{"\0\xff\n', *lines[number + 1 :]]))
        assert len(prompts(resume(local))) >= 2


@pytest.mark.parametrize(
    "record",
    [
        [1],
        {"type": "from a later version"},
        {"type": "usage", "cost": "free"},
        {"type": "step", "author": "user", "items": [{}]},
        {"type": "step", "author": "user", "items": None},
        {"type": "item", "item": "text"},
        {"type": "note", "text": "after an answer"},
        {"type": "steering"},
    ],
    ids=str,
)
def test_a_record_of_the_wrong_shape_is_skipped(local, record):
    local.run(ANSWER, prompt="one")
    with files(local)[0].open("a") as file:
        print(json.dumps(record), file=file)
    assert prompts(resume(local)) == ["one", "Go on."]


def test_a_newer_format_is_refused_and_left_alone(local, server):
    file = local.put(".codehamr/sessions/a.jsonl", '{"type": "session", "format": 3}\n')
    result = local.run(flags="--json -p --resume")
    assert (result.code, server.requests, files(local)) == (1, [], [file])
    assert "newer" in result.verdict["reason"]


def opened(local, sample):
    """The agent that has resumed a saved sample, as the model that wrote it."""
    text = (SAVED / sample).read_text().replace("old at localhost:8000", f"scripted at {local.server.url[7:]}")
    local.put(".codehamr/sessions/a.jsonl", text.replace("/home/dev/shop (Linux", directory()))
    return local.agent(ANSWER, resume="")


def directory():
    return directory_line(Places()).removeprefix("Directory: ")


def words(request):
    keys = ("encrypted_content", "content", "output", "arguments")
    return [next(item[key] for key in keys if key in item) for item in request["input"]]


def test_a_version_1_session_opens_whole(local, server):
    agent = opened(local, "session.jsonl")
    assert agent.session.totals == {"input_tokens": 820, "output_tokens": 25, "cost": 0.75}
    assert agent.session.verdict["status"] == "cancelled"
    agent.turn("Go on.")
    assert server.requests[0]["instructions"] == "The instructions as they were."
    assert words(server.requests[0]) == [
        "What is here?",
        "A shop.",
        "Größe?",
        "hm",
        '{"path": "shop.py"}',
        "1\tdef total(price, count):",
        NO_REPLY,
        "[codehamr] Your reply was empty.",
        '{"command": "sleep 99"}',
        INTERRUPTED,
        NO_REPLY,
        "Go on.",
    ]
    assert flat(resume(local)).startswith(flat(server.requests[0]))
    assert NO_REPLY not in files(local)[-1].read_text()


def test_a_version_2_session_opens_whole(local, server):
    agent = opened(local, "session-2.jsonl")
    session = agent.session
    assert (session.id, session.title, session.scale) == ("20270101-120000-0a1b2c3d", "The first task.", 0.9)
    assert session.totals == {"input_tokens": 820, "output_tokens": 25, "cost": 0.75}
    assert session.verdict["status"] == "cancelled"
    assert [step.steering for step in session.steps if step.author == "user"] == [["Briefly."], ["In metres."]]
    assert session.written == ["a line that the model wrote"]
    agent.turn("Go on.")
    *earlier, prompt = words(server.requests[0])
    assert earlier == [
        "What is here?",
        "A shop.",
        "Größe?",
        "hm",
        '{"path": "shop.py"}',
        "1\tdef total(price, count):\n\n[codehamr] The user adds: In metres.",
        '{"command": "sleep 99"}',
        INTERRUPTED,
        NO_REPLY,
    ]
    assert prompt.startswith("[codehamr] The user ran:\n$ true") and prompt.endswith("\nGo on.")


def test_the_version_2_sample_holds_every_kind_of_record_that_is_written(local):
    def kinds(path):
        return {json.loads(line)["type"] for line in path.read_text().splitlines()}

    agent = local.agent(write("new.py", "x = 1\n"), GIVE_UP)
    additions = [["Be brief."]]
    agent.turn("Write it.", lambda: additions.pop() if additions else [])
    agent.run_users_command("true", was_typed=True)
    assert kinds(files(local)[0]) == kinds(SAVED / "session-2.jsonl")


def test_a_version_1_history_opens_whole_and_grows(project):
    history = Path(shutil.copy(SAVED / "history", project.dir / ".codehamr"))
    project.run(ANSWER, flags="", prompt="", typed="Größe?\nnew\n")  # a repeat of the last entry is not added
    assert history.read_text().splitlines() == [*(SAVED / "history").read_text().splitlines(), '"new"']


@pytest.mark.parametrize("fields", [{"key": "${THE_KEY}"}, {"key": ""}], ids=["keyed", "keyless"])
def test_a_version_1_trust_file_opens_whole(local, server, fields):
    local.put("../settings/trusted", (SAVED / "trusted").read_bytes())
    local.env |= {"THE_KEY": "secret", "http_proxy": server.url}
    local.configure(url="http://model.invalid:8000", **fields)
    assert local.run(ANSWER, flags="-p").code == 0


def test_a_session_whose_file_is_cleaned_away_is_saved_again(local, server):
    local.run(read("shop.py"), bash("rm -r .codehamr/sessions"), ANSWER)
    last = server.requests[-1]
    assert flat(resume(local)).startswith(flat(last))


def session_id(project, prompt):
    agent = project.agent(ANSWER)
    agent.turn(prompt)
    return agent.session.id


def test_a_session_keeps_its_id_and_is_reached_by_it_past_newer_ones(local, server):
    first = session_id(local, "one")
    for prompt in ("two", "three"):
        session_id(local, "another session")
        assert local.run(flags=f"-p --session {first}", prompt=prompt).code == 0
    assert prompts(server.requests[-1]) == ["one", "two", "three"]


@pytest.mark.parametrize("wrong", ["20200101-000000-00000000", "../config", "*"])
def test_an_unknown_id_is_refused_with_those_that_exist(local, server, wrong):
    known = session_id(local, "one")
    result = local.run(flags=f"--json -p --session '{wrong}'")
    assert (result.code, len(server.requests)) == (1, 1)
    assert known in result.verdict["reason"]


def test_two_instances_that_resume_one_session_do_not_mix_their_turns(local):
    session_id(local, "one")
    left, right = (local.agent(resume="") for _ in range(2))
    left.turn("left")
    right.turn("right")
    left.turn("left again")
    os.utime(right.session.path, (2, 2))
    assert prompts(resume(local)) in (["one", "left", "left again", "Go on."], ["one", "right", "Go on."])


def test_a_copied_project_tells_the_model_its_new_folder_once_and_keeps_the_prefix(local, server):
    local.run(ANSWER, prompt="one")
    copy = shutil.copytree(local.dir, local.base / "shop copy")
    os.chdir(copy)
    resume(local, "two")
    request = resume(local, "three")
    assert [str(copy) in prompt for prompt in prompts(request)] == [False, True, False]
    assert flat(request).startswith(flat(server.requests[0]))
    os.chdir(local.dir)
    assert prompts(resume(local)) == ["one", "Go on."]


def test_a_copy_that_gives_the_files_new_times_loses_no_turn(local):
    local.run(ANSWER, prompt="one")
    resume(local, "two")
    for seconds, file in enumerate(reversed(files(local)), 1):
        os.utime(file, (seconds, seconds))
    assert prompts(resume(local)) == ["one", "two", "Go on."]


def test_a_pasted_listing_is_not_taken_for_a_move(local):
    local.run(ANSWER, prompt="PowerShell says:\nDirectory: C:\\shop")
    assert prompts(resume(local))[-1] == "Go on."


@pytest.mark.parametrize("first", ["", "true one"])
def test_a_pinned_check_that_came_or_went_is_told_once_with_the_next_prompt(local, server, first):
    local.agent(ANSWER, check=first).turn("Hi.")
    assert (PINNED in server.requests[0]["instructions"]) == bool(first)
    before = first
    for check in ("true one", "true one", "true", "", "", "true one"):
        local.agent(resume="", check=check).turn("Hi.")
        old, new = server.requests[-2:]
        rule = f"{PINNED} `{check}`" if check else UNPINNED
        assert prompts(new)[-1] == "Hi." if check == before else rule in prompts(new)[-1]
        assert flat(new).startswith(flat(old))
        before = check


def test_a_pinned_check_is_told_again_when_a_shrink_has_dropped_the_news(local, server):
    local.configure(context_size=4096)
    local.agent(ANSWER).turn("Hi.")
    agent = local.agent(resume="", check="true")
    for number in range(12):
        agent.turn(f"{number} {'word ' * 400}")
        assert PINNED in flat(server.requests[-1]), number


def test_what_the_model_wrote_is_still_its_own_after_resuming_twice(local):
    local.run(write("notes.md", "the first draft\nof two lines\n"), ANSWER)
    resume(local)
    local.run(write("notes.md", "the second draft\n"), GIVE_UP, flags="--yolo -p --resume")
    assert local.get("notes.md") == b"the second draft\n"
