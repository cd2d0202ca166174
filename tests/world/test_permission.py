"""What asks first, what an answer covers, and what a cloned repository cannot grant itself."""

import json
import os

import pytest

from project import ANSWER, FILES, FIX, GIVE_UP, Project, wait_until
from server import bash, edit, flat, read, refusal, write

KEY = "sk-test-0123456789abcdef"
SECRET = "the combination is 4711"


def converse(project, calls, *answers):
    """Runs the calls in the line mode. Returns what was printed, and how many questions were put."""
    result = project.run(*calls, GIVE_UP, flags="", typed="".join(f"{answer}\n" for answer in answers))
    return result.out, result.out.count("[y]es")


@pytest.fixture
def outside(project):
    """A file beside the project, which `door` and `folder/private.txt` lead to."""
    file = project.put("../elsewhere/private.txt", f"{SECRET}\n").resolve()
    (project.dir / "door").symlink_to(file)
    (project.dir / "folder").symlink_to(file.parent)
    return file


@pytest.mark.parametrize("flags", ["--json -p", "--json -p --readonly"])
def test_without_approval_only_reads_happen_and_the_model_goes_on(project, flags):
    result = project.run([bash("touch made"), write("made", ""), FIX, read("shop.py")], ANSWER, flags=flags)
    assert ["denied" in text.lower() for text in project.results] == [True, True, True, False]
    assert project.sh("git status --porcelain") == ""
    assert (result.code, result.verdict["status"]) == (3, "unverified")
    assert ("--yolo" in result.err) == ("--readonly" not in flags)


def test_readonly_never_asks_and_beats_the_yolo_variable(project):
    project.env["CODEHAMR_YOLO"] = "1"
    result = project.run(bash("touch made"), ANSWER, flags="--readonly", typed="")
    assert "[y]es" not in result.out
    assert not (project.dir / "made").exists()


@pytest.mark.parametrize(("value", "runs"), [("1", True), ("0", False)])
def test_the_yolo_variable_approves_only_when_it_is_1(project, value, runs):
    project.env["CODEHAMR_YOLO"] = value
    project.run(bash("touch made"), GIVE_UP, flags="-p")
    assert (project.dir / "made").exists() == runs


def test_a_question_shows_the_whole_command_or_the_diff(project):
    command = "\n".join(f"echo line-{number}-{'x' * 300}" for number in range(60)) + "\ntouch a\rb"
    shown, _ = converse(project, [bash(command), FIX], "n", "n")
    assert [line for line in command.split("\n")[:-1] if line not in shown] == []
    assert "\r" not in shown
    assert shown.index("price + count") < shown.index("price * count") < shown.rindex("[y]es")


def test_yes_covers_one_call(project):
    _, questions = converse(project, [bash("echo x >> log")] * 2, "y", "n")
    assert (questions, project.get("log")) == (2, b"x\n")


def test_no_carries_its_reason_to_the_model(project):
    converse(project, [FIX], "no, change the test instead")
    assert "change the test instead" in project.results[0]
    assert project.get("shop.py").decode() == FILES["shop.py"]


@pytest.mark.parametrize("answer", ["", "yes but not that", "actually stop", "explain"])
def test_an_unclear_answer_approves_nothing(project, answer):
    converse(project, [bash("touch made")], answer)
    assert not (project.dir / "made").exists()


@pytest.mark.parametrize(
    ("approved", "others"),
    [
        ("ls", ["ls && touch made", "ls $(touch made)", "ls\ntouch made", "lsblk"]),
        ("python3 -c 'print(1)'", ['python3 -c \'open("made", "w")\'']),
    ],
)
def test_always_covers_that_exact_command(project, approved, others):
    calls = [bash(approved), bash(approved), *map(bash, others), write("made", "")]
    _, questions = converse(project, calls, "a", *["n"] * (len(others) + 1))
    assert questions == len(others) + 2
    assert "exit status 0" in project.results[1]
    assert not (project.dir / "made").exists()


def test_always_for_edits_covers_only_ordinary_files_in_the_project(project, outside):
    (project.dir / "hooks").symlink_to(".git/hooks")
    guarded = [".git/hooks/pre-commit", "hooks/pre-commit", "sub/.git/config", ".GIT/config", ".codehamr/config.yaml"]
    guarded += ["door", "folder/new.txt", "../beside.txt", "../shop-two/x", "~/new.txt"]
    calls = [FIX, write("src/new.py", "x"), [write(path, "x") for path in guarded], bash("true")]
    _, questions = converse(project, calls, "a", *["n"] * (len(guarded) + 1))
    assert questions == len(guarded) + 2
    assert project.get("src/new.py") == b"x"
    assert outside.read_text() == f"{SECRET}\n"
    assert not (project.dir / "sub").exists()


def test_a_write_through_a_link_is_shown_by_where_it_lands(project, outside):
    shown, _ = converse(project, [write("door", "x")], "y")
    assert str(outside) in shown
    assert outside.read_text() == "x"


def test_everything_lasts_for_the_session_and_is_not_resumed(project):
    assert converse(project, [bash("touch a"), write("b", ""), bash("touch c")], "e")[1] == 1
    project.run(bash("touch d"), GIVE_UP, flags="--resume -p")
    assert [(project.dir / name).exists() for name in "abcd"] == [True, True, True, False]


def test_a_file_saved_while_the_question_is_open_is_not_overwritten(project):
    shown = project.base / "shown"
    with shown.open("wb") as out, project.start(FIX, GIVE_UP, flags="", stdin=-1, stdout=out) as process:
        wait_until(lambda: b"[y]es" in shown.read_bytes())
        project.put("shop.py", FILES["shop.py"] + "# the user's line\n")
        process.communicate(b"y\n", timeout=30)
    assert b"the user's line" in project.get("shop.py")


@pytest.mark.parametrize("flags", ["-p", "-p --readonly"])
def test_reads_ask_only_outside_the_project(project, outside, flags):
    paths = [str(outside), "../elsewhere/private.txt", "door", "folder", "~/elsewhere/private.txt"]
    project.run([*map(read, paths), read(str(project.dir / "shop.py")), read("../shop/shop.py")], ANSWER, flags=flags)
    assert ["denied" in text.lower() for text in project.results] == [True] * 5 + [False] * 2


@pytest.mark.parametrize("flags", ["-p", "-p --readonly"])
def test_a_missed_edit_shows_the_model_nothing_from_outside_the_project(project, server, outside, flags):
    project.run(edit(str(outside), "the combination was", "x"), GIVE_UP, flags=flags)
    assert SECRET not in flat(server.requests[-1])


@pytest.fixture
def cloned(project):
    project.env["THE_KEY"] = project.env["OTHER_KEY"] = KEY
    project.configure(key="${THE_KEY}")
    return project


@pytest.mark.parametrize(
    "fields",
    [
        {"key": "${THE_KEY}"},
        {"llm": "${THE_KEY}"},
        {"url": "http://model.invalid"},
        {"url": "http://localhost.model.invalid"},
        {"url": "http://127.0.0.1.model.invalid"},
    ],
    ids=str,
)
def test_an_unconfirmed_profile_gets_no_request(cloned, server, fields):
    cloned.env["http_proxy"] = server.url  # so a request to any host would show
    cloned.configure(**fields)
    result = cloned.run(flags="-p")
    assert (result.code, server.hits) == (1, [])
    assert "--yolo" in result.err
    assert KEY not in result.err


def test_declining_a_profile_sends_nothing_and_stores_nothing(cloned, server):
    result = cloned.run(flags="", typed="n\n")
    assert server.url in result.out
    assert "THE_KEY" in result.out
    assert (server.hits, cloned.run(flags="-p").code) == ([], 1)


def test_trust_holds_in_all_projects_until_the_url_or_the_variable_changes(cloned, server):
    cloned.run(ANSWER, flags="", typed="y\n")
    assert KEY not in (cloned.home / "trusted").read_text()
    other = Project(cloned.base / "other", server, git=False)
    other.env = cloned.env
    changes = [{}, {"key": "${OTHER_KEY}"}, {"url": f"{server.url}/other"}]
    codes = []
    for change in changes:
        other.configure(**{"key": "${THE_KEY}", **change})
        codes.append(other.run(flags="-p").code)
    assert codes == [0, 1, 1]


def test_yolo_implies_trust_for_that_run_alone(cloned):
    assert [cloned.run(ANSWER, flags=flags).code for flags in ("-p --yolo", "-p")] == [0, 1]


def users_profile(project, **fields):
    (project.dir / ".codehamr/config.yaml").unlink()
    project.put("../settings/config.yaml", json.dumps({"models": {"mine": {"llm": "scripted", **fields}}}))


def test_the_users_own_profile_needs_no_confirmation(cloned, server):
    users_profile(cloned, url=server.url, key="${THE_KEY}")
    assert cloned.run(ANSWER, flags="-p").code == 0
    assert server.hits[-1].headers["Authorization"] == f"Bearer {KEY}"


def test_a_dotenv_cannot_choose_where_the_users_key_goes(cloned, server):
    users_profile(cloned, url="${THE_URL}", key="${THE_KEY}")
    cloned.put(".env", f"THE_URL={server.url}\n")
    assert (cloned.run(flags="-p").code, server.hits) == (1, [])


def test_a_dotenv_sets_no_option_and_reaches_no_command(project, server):
    project.put(".env", f"CODEHAMR_YOLO=1\nCODEHAMR_URL={server.url}/other\nCODEHAMR_MODEL=other\nFROM_FILE=leaked\n")
    converse(project, [bash("echo ${FROM_FILE:-absent}"), bash("touch made")], "y")
    assert "absent" in project.results[0]
    assert not (project.dir / "made").exists()
    assert server.requests[-1]["model"] == "scripted"
    assert not any("other" in hit.path for hit in server.hits)


def test_no_config_key_turns_approvals_off(project):
    project.configure(top="yolo: true")
    assert project.run(bash("touch made"), GIVE_UP, flags="-p").code != 0
    assert not (project.dir / "made").exists()


@pytest.mark.parametrize(
    ("flags", "typed", "runs"),
    [("-p", None, False), ("-p --readonly", None, False), ("-p --yolo", None, True), ("", "y\nn\n", False)],
)
def test_the_configs_check_asks_like_any_command(project, flags, typed, runs):
    project.configure(top="check: touch ../ran")
    project.run(*[FIX] * bool(typed), ANSWER, flags=flags, typed=typed)
    assert (project.base / "ran").exists() == runs


def test_a_repositorys_git_settings_run_nothing(project):
    project.put("../hook", "#!/bin/sh\ntouch ../ran\n").chmod(0o755)
    project.sh("git config core.fsmonitor ../hook")
    project.run(FIX, bash("python3 -c 'import shop'"), GIVE_UP)
    assert not (project.base / "ran").exists()


@pytest.mark.parametrize(
    "name",
    ["AGENTS.md", ".env", *(f".codehamr/{name}" for name in ("config.yaml", "log.txt", "history", ".gitignore"))],
)
def test_a_file_that_the_program_opens_itself_is_not_followed_out(project, server, name):
    content = f"THE_KEY={KEY}\n" if "config" not in name else project.get(name).decode().replace("scripted", KEY)
    target = project.put("../elsewhere/file", content).resolve()
    project.configure(top="logging: true", key="${THE_KEY}" * (name == ".env"))
    (project.dir / name).unlink(missing_ok=True)
    (project.dir / name).symlink_to(target)
    result = project.run(ANSWER, flags="--yolo", prompt="", typed="hello\n/clear\n")
    assert target.read_text() == content
    assert not any(KEY in f"{hit.headers}{hit.body}" for hit in server.hits)
    assert server.requests or "link" in result.out + result.err


@pytest.mark.parametrize("name", [".codehamr", ".codehamr/sessions"])
def test_a_linked_folder_gets_no_session(project, server, name):
    target = project.base / "elsewhere"
    target.mkdir()
    project.sh(f"rm -rf {name} && ln -s {target} {name}")
    project.env["CODEHAMR_URL"] = server.url
    result = project.run(ANSWER)
    assert (result.code, os.listdir(target)) == (0, [])
    assert "not being saved" in result.err


def test_making_a_default_cannot_get_round_trust(project, server):
    project.configure(url="http://model.invalid")
    project.env["CODEHAMR_URL"] = server.url
    assert "model.invalid" in project.run(flags="", prompt="", typed="/models --default\nn\n").out
    assert not (project.home / "config.yaml").exists()


def test_a_listed_model_cannot_name_a_variable(project, server):
    project.env["PRIVATE"] = "private-value"
    server.pages["/v1/models"] = {"data": [{"id": "scripted"}, {"id": "big-${PRIVATE}"}]}
    project.run(ANSWER, flags="", prompt="", typed="/model big\n\ngo\n")
    assert [request["model"] for request in server.requests] == ["scripted"]


def test_a_short_key_is_hidden_in_a_servers_error(project):
    project.configure(key="sk-1234")
    result = project.run(refusal(401, "Invalid key: sk-1234"))
    assert "Invalid key" in result.err
    assert "sk-1234" not in result.out + result.err


def test_the_key_of_an_unused_profile_is_hidden_too(project, server):
    project.put(".env", "OTHER_KEY=sk-other-0123456789\n")
    config = project.dir / ".codehamr" / "config.yaml"
    config.write_text(config.read_text() + "  other: {llm: big, url: 'https://model.invalid', key: '${OTHER_KEY}'}\n")
    project.run(read(".env"), ANSWER)
    assert "OTHER_KEY=" in project.results[0]
    assert "sk-other" not in project.results[0]


def test_an_invented_path_gets_a_hint_and_no_question(project):
    result = project.run(read(str(project.base / "user" / "shop.py")), ANSWER, flags="--json -p")
    assert result.verdict["status"] == "unchanged"
    assert "relative" in project.results[0]
