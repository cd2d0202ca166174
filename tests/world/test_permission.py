"""What asks first, and what an answer covers."""

import re

import pytest

import codehamr
from project import ANSWER, FILES, FIX, GIVE_UP, wait_until
from server import bash, read, write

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


def test_yes_covers_one_call_and_no_carries_its_reason_to_the_model(project):
    calls = [bash("echo x >> log"), bash("echo x >> log"), FIX, bash("touch made")]
    _, questions = converse(project, [calls], "y", "n", "no, change the test instead", "explain")
    assert (project.get("log"), project.get("shop.py").decode()) == (b"x\n", FILES["shop.py"])
    assert "change the test instead" in project.results[2]
    assert questions >= 4 and not (project.dir / "made").exists()


def test_an_unclear_answer_approves_nothing():
    question = codehamr.Question("Run this?", tuple(codehamr.Answer))
    unclear = ["", "yes but not that", "actually stop", "explain", "ye", "always?"]
    assert [typed for typed in unclear if question.accepts(typed)] == []
    without_always = question._replace(choices=(codehamr.Answer.YES, codehamr.Answer.NO))
    assert not without_always.accepts("a") and not without_always.accepts("e")


def test_always_says_what_it_grants_and_covers_only_that(project):
    project.put(".env", SECRET)
    project.put("../bin/pytest", "#!/bin/sh\necho ran\n").chmod(0o755)
    project.env["PATH"] = f"{project.base / 'bin'}:{project.env['PATH']}"
    granting = [bash("ls"), bash("pytest -q"), bash("echo x >> log")]
    covered = [bash("cat shop.py | head -1"), bash("cd . && pytest -x | tail; pwd"), bash("echo x >> log")]
    others = [bash("ls && touch made"), bash("cat .env"), bash("pytest -p x"), write("made", ""), read(".env")]
    shown, questions = converse(project, [granting, covered, others], *"aaa", *"nnnnn")
    assert questions == 8
    assert ["said no" in text for text in project.results] == [False] * 6 + [True] * 5
    offers = re.findall(r"\[a\]lways allow (.*?), \[", shown)
    assert offers[:4] == [codehamr.LOOKS, "any pytest run", "this command", "`touch made`"]


def test_always_for_edits_covers_only_ordinary_files_in_the_project(project, outside):
    (project.dir / "hooks").symlink_to(".git/hooks")
    guarded = [".git/hooks/pre-commit", "hooks/pre-commit", "sub/.git/config", ".GIT/new", ".codehamr/notes"]
    guarded += ["door", "folder/new.txt", "../beside.txt", "../shop-two/x", "~/new.txt"]
    calls = [FIX, write("src/new.py", "x"), [write(path, "x") for path in guarded], bash("true")]
    outside.write_text("")  # so that no write is refused for dropping unseen lines
    shown, questions = converse(project, calls, "a", *["n"] * (len(guarded) + 1))
    assert questions == len(guarded) + 2
    assert project.get("src/new.py") == b"x"
    assert str(outside) in shown  # a write through a link is shown by where it lands
    assert outside.read_text() == ""
    assert not (project.dir / "sub").exists()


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


def test_a_dotenv_sets_no_option_and_reaches_no_command(project, server):
    project.put(".env", f"CODEHAMR_YOLO=1\nCODEHAMR_URL={server.url}/other\nCODEHAMR_MODEL=other\nFROM_FILE=leaked\n")
    converse(project, [bash("echo ${FROM_FILE:-absent}"), bash("touch made")], "y")
    assert "absent" in project.results[0]
    assert not (project.dir / "made").exists()
    assert server.requests[-1]["model"] == "scripted"
    assert not any("other" in hit.path for hit in server.hits)


@pytest.mark.parametrize(
    ("flags", "typed", "runs"),
    [("-p", None, False), ("-p --readonly", None, False), ("-p --yolo", None, True), ("", "y\nn\n", False)],
)
def test_the_configs_check_asks_like_any_command(project, flags, typed, runs):
    project.configure(top="check: touch ../ran")
    project.run(*[FIX] * bool(typed), ANSWER, flags=flags, typed=typed)
    assert (project.base / "ran").exists() == runs


def test_an_invented_path_gets_a_hint_and_no_question(project):
    result = project.run(read(str(project.base / "user" / "shop.py")), ANSWER, flags="--json -p")
    assert result.verdict["status"] == "unchanged"
    assert "relative" in project.results[0]
