"""/undo and /diff, case by case: what comes back, what is left alone, and that nothing is lost."""

import os
import shutil
import time

import pytest

import codehamr
from project import FIX, GIVE_UP
from seat import Seat
from server import bash, edit, flat, read, write
from trees import contents, kept, tree

WORK = b"an afternoon's work\n"
NOTHING_LEFT = "No change by this session"


@pytest.fixture(params=["small", "large"])
def any_size(request, monkeypatch):
    """In a large repository, git's index stands in for the files that look clean."""
    if request.param == "large":
        monkeypatch.setattr(codehamr, "SMALL_PROJECT_FILES", 0)


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(codehamr, "SMALL_PROJECT_FILES", 0)


def undone(project, *steps, **options):
    """Takes a turn and takes it back, which must restore every file. Returns what /undo printed."""
    before = tree(project.dir)
    seat = Seat(project, **options)
    seat.turn(*steps)
    assert tree(project.dir) != before
    shown = seat.undo()
    assert tree(project.dir) == before, shown
    assert "Left alone" not in shown
    return shown


def git_state(project):
    return project.get(".git/index"), project.sh("git branch -v && git stash list && git reflog --all")


def meanwhile(project, name, content, step):
    """The user saves a file while the model is thinking about this step."""
    return lambda _: project.put(name, content) and step


# What comes back


@pytest.mark.parametrize("line", ["git checkout -- .", "git reset -q --hard", "git clean -fdxq", "git stash -uq"])
def test_uncommitted_work_that_git_threw_away_comes_back(project, any_size, line):
    project.put("shop.py", "staged\n")
    project.sh("git add shop.py")
    project.put("shop.py", WORK)
    project.put("drafts/plan.bin", b"\0\xff" + WORK)
    assert "Undone" in undone(project, bash(line))


def test_undo_works_after_a_resume_though_git_clean_took_the_session(project):
    project.put("draft", WORK)
    project.run(bash("git clean -fdxq"), FIX, GIVE_UP)
    project.configure()
    result = project.run(flags="--resume", prompt="", typed="/undo\n")
    assert project.get("draft") == WORK, result
    assert b"price + count" in project.get("shop.py")


def test_index_stash_and_branches_stay_as_the_turn_left_them(project):
    project.sh("echo older >> shop.py && git stash -q && git branch other")
    project.put("shop.py", WORK)
    before = tree(project.dir)
    seat = Seat(project)
    seat.turn(bash("git stash -q"), FIX, bash("git commit -qam fix && echo x > staged && git add staged"))
    repository = git_state(project)
    seat.undo()
    assert tree(project.dir) == before
    assert git_state(project) == repository


def test_a_turn_that_changes_no_file_leaves_git_as_it_was(project, any_size):
    os.utime(project.dir / "shop.py", (1, 1))  # `git status` would refresh the index
    repository = git_state(project)
    Seat(project).turn(bash("sh -c : && mkdir -p ."))
    assert git_state(project) == repository


def test_what_git_would_restore_differently_comes_back_exactly(project, any_size):
    project.put(".gitattributes", "*.bat text eol=crlf\n")
    project.put("run.bat", b"a\r\nb\r\n")
    project.put("saved-with-lf.bat", b"c\nd\n")
    project.put("token", "secret\n").chmod(0o600)
    project.put("frozen", "read only\n").chmod(0o444)
    project.sh("echo base | tee assumed > skipped && ln -s nowhere link && git config core.safecrlf false")
    project.commit()
    project.sh("git update-index --assume-unchanged assumed && git update-index --skip-worktree skipped")
    project.sh("echo mine | tee assumed > skipped")
    project.put("intended", WORK)
    project.sh("git add -N intended")
    assert "token" in undone(project, bash("rm -f *"))


def test_a_small_project_keeps_what_a_filter_hides_from_git(project):
    project.put(".gitattributes", "shouted filter=upper\n*.txt text\n")
    project.sh("git config filter.upper.clean 'tr a-z A-Z' && git config core.safecrlf false")
    project.put("shouted", "quiet\n")
    project.put("mixed.txt", b"a\r\nb\nc\r\n")
    project.commit()
    assert "mixed.txt" in undone(project, bash("rm shouted mixed.txt"))


def test_a_large_project_names_a_file_that_gits_copy_cannot_rebuild(project, large):
    project.put(".gitattributes", "*.txt text\n")
    os.utime(project.put("mixed.txt", b"a\r\nb\nc\r\n"), (1, 1))
    project.sh("git config core.safecrlf false")
    project.commit()
    seat = Seat(project)
    assert "may not be able to take back mixed.txt" in seat.turn(bash("rm mixed.txt"))
    assert "mixed.txt (" in seat.undo()
    assert not (project.dir / "mixed.txt").exists()


@pytest.mark.parametrize("is_submodule", [True, False], ids=["submodule", "untracked clone"])
def test_files_of_an_inner_repository_come_back(project, any_size, is_submodule):
    project.put("lib/clean.c", "clean\n")
    project.put("lib/dirty.c", "committed\n")
    project.sh("cd lib && git init -q && git add . && git -c user.name=a -c user.email=a@example.com commit -qm lib")
    if is_submodule:
        project.sh("git -c advice.addEmbeddedRepo=false add lib 2>&1 && git commit -qm lib")
    project.put("lib/dirty.c", WORK)
    project.put("lib/new.c", WORK)
    assert "lib/dirty.c" in undone(project, bash("cd lib && git checkout -- . && rm clean.c new.c && echo > made.c"))


def test_in_a_subfolder_the_whole_repository_is_covered(project, any_size):
    project.put("app/main.py", WORK)
    project.put("app/.codehamr/config.yaml", project.get(".codehamr/config.yaml"))
    shown = undone(project, bash("rm main.py ../shop.py"), write("../lib/new.py", "x\n"), folder="app")
    assert "../shop.py" in shown


def test_a_subfolder_that_the_repository_ignores_is_covered(project):
    project.put(".gitignore", "scratch/\n")
    project.put("scratch/main.py", WORK)
    project.put("scratch/.codehamr/config.yaml", project.get(".codehamr/config.yaml"))
    assert "main.py" in undone(project, bash("rm main.py"), folder="scratch")


def test_an_ignored_file_that_a_file_tool_changed_comes_back(project, any_size):
    project.put(".gitignore", "local.*\n")
    project.put("local.ini", "port = 1\n").chmod(0o600)
    assert "local.ini" in undone(project, edit("local.ini", "1", "2"), write("local.new", "x"), bash("rm local.ini"))


def test_a_file_that_the_turn_began_to_ignore_comes_back(project):
    project.put("draft", WORK)
    assert "draft" in undone(project, bash("echo draft > .gitignore"), bash("echo gone > draft"))


@pytest.mark.parametrize(
    ("rules", "line"),
    [
        (".gitignore", ": > .gitignore"),
        (".gitignore", "rm .gitignore"),
        (".git/info/exclude", ": > .git/info/exclude"),
        (".git/info/exclude", "git add -f local.ini"),
        (".git/info/exclude", "rm -rf .git"),
    ],
)
def test_a_file_that_only_came_into_view_is_not_removed(project, rules, line):
    project.put(rules, "local.ini\n")
    project.put("local.ini", WORK)
    time.sleep(0.05)  # or it might be the turn's own
    assert "local.ini" not in undone(project, bash(f"echo x > new && {line}"))


def test_a_first_commit_does_not_make_old_files_the_turns_own(project):
    shutil.rmtree(project.dir / ".git")
    project.put("measurements.log", WORK)
    project.put("target/notes", WORK)
    time.sleep(0.05)
    assert "measurements" not in undone(project, bash("echo x > new && git init -q && git add -A"))


@pytest.mark.parametrize(
    "line",
    [
        "rm it && mkdir -p it/empty/too",
        "rm -r src && echo x > src",
        "mv src lib && ln -s lib src",
        "rm -r src && ln -s .. src",
        "mv it x && mv src it && mv x src",
        "ln -sf shop.py it",
        "command rm it",
    ],
)
def test_whatever_took_a_files_place_makes_way(project, line):
    project.put("it", WORK)
    project.put("src/deep/a.py", WORK)
    assert "Undone" in undone(project, bash(line))


@pytest.mark.parametrize("move", ["mv", "git mv"])
def test_a_rename_that_only_changes_case_is_taken_back(project, move):
    """This is a real test only where the file system ignores case, as on macOS."""
    assert "shop.py" in undone(project, bash(f"{move} shop.py Shop.py"))


def test_a_moved_folder_goes_though_its_old_names_are_in_use_again(project):
    project.put("src/it", WORK)
    time.sleep(0.05)  # moving a folder leaves its files' times as they are
    assert "lib/it" in undone(project, bash("mv src lib && mkdir src && echo x > src/it && git add -A"))


def test_odd_names_come_back(project, any_size):
    for name in ("-rf", "two\nlines", "tab\there", 'a "quote"', "大 小", "*", "n" * 250):
        project.put(f"odd/{name}", name)
    project.commit()
    assert "odd/-rf" in undone(project, bash("rm -r odd"))


def test_a_name_that_is_not_utf8_comes_back_and_the_session_goes_on(project):
    try:
        file = project.put(os.fsdecode(b"caf\xe9"), WORK)
    except OSError:
        pytest.skip("this file system takes only UTF-8 names")
    seat = Seat(project)
    seat.turn(bash("rm caf*"))
    seat.undo()
    assert file.read_bytes() == WORK
    seat.turn()


def test_a_folder_that_was_empty_before_the_turn_stays(project):
    (project.dir / "uploads").mkdir()
    undone(project, write("uploads/a", "x"), write("new/deep/b", "x"))
    assert (project.dir / "uploads").is_dir()


def test_each_undo_goes_one_changing_turn_further_back(project):
    seat, trees = Seat(project), []
    for step in (FIX, bash("mv shop.py till.py"), edit("till.py", "*", "/")):
        trees.append(tree(project.dir))
        seat.turn(step)
        seat.turn(read("test_shop.py"), bash("touch test_shop.py"), edit("test_shop.py", "not there", "x"))
    for before in reversed(trees):
        seat.undo()
        assert tree(project.dir) == before
    assert NOTHING_LEFT in seat.undo()
    assert NOTHING_LEFT in Seat(project, "--resume").undo()


def test_another_sessions_turns_are_not_undone(project):
    Seat(project).turn(FIX)
    assert NOTHING_LEFT in Seat(project).undo()
    assert b"price * count" in project.get("shop.py")


# What is left alone


def test_a_turn_that_changed_branch_is_declined_until_git_is_back(project):
    seat = Seat(project)
    seat.turn(bash("git checkout -qb fix"), FIX)
    assert "Nothing was undone" in seat.undo()
    assert b"price * count" in project.get("shop.py")
    project.sh("git checkout -q -")
    seat.undo()
    assert b"price + count" in project.get("shop.py")


def test_what_the_user_changed_since_is_named_and_its_earlier_content_kept(project):
    project.put("gone", "before\n")
    before = contents(project.dir)
    seat = Seat(project)
    seat.turn(FIX, write("new", "x\n"), bash("rm gone test_shop.py"))
    for name in ("shop.py", "new", "gone"):
        project.put(name, WORK)
    shown = seat.undo()
    for name in ("shop.py", "new", "gone"):
        assert project.get(name) == WORK
        assert f"{name} (changed since)" in shown
    assert (project.dir / "test_shop.py").exists()
    assert before <= contents(project.dir) | kept(shown)


def test_a_file_that_the_user_made_private_since_stays_private(project):
    project.put("it", "a\n").chmod(0o644)
    seat = Seat(project)
    seat.turn(edit("it", "a", "b"))
    (project.dir / "it").chmod(0o600)
    seat.undo()
    assert tree(project.dir)["it"][0] == "0o600"


def test_what_the_user_does_during_the_turn_or_with_a_bang_stays(project, any_size):
    seat = Seat(project)
    seat.turn(
        bash("echo x > one"),
        meanwhile(project, "test_shop.py", WORK, bash("echo x > two")),
        meanwhile(project, "mine", WORK, FIX),
    )
    seat.enter("!echo typed > typed")
    seat.undo()
    assert sorted(tree(project.dir)) == ["mine", "shop.py", "test_shop.py", "typed"]
    assert project.get("test_shop.py") == project.get("mine") == WORK


@pytest.mark.parametrize("later", [bash("echo more >> it"), edit("it", "saved", "edited")], ids=["shell", "edit"])
def test_a_save_between_two_changes_of_a_file_loses_neither_version(project, later):
    project.put("it", WORK)
    seat = Seat(project)
    seat.turn(bash("echo wiped > it"), meanwhile(project, "it", "saved\n", later))
    shown = seat.undo()
    assert project.get("it") == b"saved\n"
    assert ("it", WORK) in kept(shown)


@pytest.mark.parametrize(
    "obstacle",
    ["echo x > src", "mkdir -p src/it && echo x > src/it/mine", "ln -s ../elsewhere src", "mkdir src && mkfifo src/it"],
)
def test_a_file_whose_place_is_taken_is_named_and_kept(project, obstacle):
    project.put("src/it", WORK)
    (project.base / "elsewhere").mkdir()
    seat = Seat(project)
    seat.turn(bash("rm -r src"))
    project.sh(obstacle)
    before = tree(project.dir)
    shown = seat.undo()
    assert tree(project.dir) == before
    assert not os.listdir(project.base / "elsewhere")
    assert "src/it (" in shown
    assert ("src/it", WORK) in kept(shown)


def test_a_file_seen_through_a_new_link_is_not_taken_for_restored(project):
    project.put("src/it", WORK)
    seat = Seat(project)
    seat.turn(bash("mv src lib"))
    (project.dir / "src").symlink_to("copy")
    project.put("copy/it", WORK)
    shown = seat.undo()
    assert "src/it (" in shown
    assert ("src/it", WORK) in kept(shown)


def test_undo_keeps_what_it_overwrites_or_removes(project):
    seat = Seat(project)
    seat.turn(FIX, bash("mkdir new && echo x > new/file && ln -s nowhere new/link"))
    before = contents(project.dir)
    shown = seat.undo()
    assert kept(shown) == before - contents(project.dir)
    assert len(kept(shown)) == 3


def test_a_file_outside_the_project_is_not_touched(project):
    seat = Seat(project)
    seat.turn(FIX, write(str(project.base / "outside"), "x"))
    seat.undo()
    assert (project.base / "outside").read_text() == "x"


# After a kill


def test_after_a_kill_missing_files_come_back_and_the_rest_is_named(project):
    project.put("gone", WORK)
    project.put("changed", WORK)
    line = "rm gone shop.py; echo x > changed; echo x > new; kill -9 $PPID"
    assert project.run(bash(line)).code != 0
    shown = Seat(project, "--resume").undo()
    assert project.get("gone") == WORK
    assert b"price + count" in project.get("shop.py")
    assert project.get("changed") == project.get("new") == b"x\n"
    assert "changed (" in shown
    assert "new (" in shown
    assert ("changed", WORK) in kept(shown)


def test_a_kill_right_after_git_clean_took_the_session_can_be_undone(project):
    project.put("draft", WORK)
    assert project.run(bash("git clean -fdxq; kill -9 $PPID")).code != 0
    project.configure()
    Seat(project).undo()
    assert project.get("draft") == WORK


# What the user and the model are told


def test_the_model_is_told_once_with_the_next_prompt_also_after_a_resume(project):
    seat = Seat(project)
    seat.turn(FIX)
    asked = len(project.server.requests)
    seat.undo()
    assert len(project.server.requests) == asked
    seat = Seat(project, "--resume")
    seat.turn()
    prompt = project.server.requests[-1]["input"][-1]["content"]
    assert "undid" in prompt
    assert "shop.py" in prompt
    seat.turn()
    assert flat(project.server.requests[-1]).count("undid") == 1


def test_the_verdict_counts_lines_and_points_to_undo(project):
    shown = Seat(project).turn(FIX, bash("printf 'a\\nb\\n' > new"))
    assert "new +2 -0, shop.py +1 -1" in shown
    assert "/undo" in shown


def test_diff_shows_the_last_changing_turn_and_changes_nothing(project):
    project.put("gone", WORK)
    seat = Seat(project)
    seat.turn(write("older", "x\n"))
    seat.turn(FIX, bash(r"rm gone; echo fresh > new; printf '\0' > blob; chmod +x test_shop.py"))
    seat.turn(read("new"))
    project.put("shop.py", "the user's own\n")
    before = tree(project.dir)
    rows = [" ".join(row.split()) for row in Seat(project, "--resume").enter("/diff").splitlines()]
    assert rows == [
        "blob (created, binary or not kept)",
        "gone (removed)",
        "- 1 an afternoon's work",
        "new (created)",
        "+ 1 fresh",
        "shop.py (changed)",
        "1 def total(price, count):",
        "- 2 return price + count",
        "+ 2 return price * count",
        "test_shop.py (changed)",
    ]
    assert tree(project.dir) == before
