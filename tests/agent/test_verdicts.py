"""The verdict: its status, what it reports, pinned checks, and work that a turn left unchecked."""

import pytest

from codehamr import Mode, is_prose, is_test_file
from server import bash, edit, flat, outputs, read, refusal, say, write
from turns import CLAIM, DONE, FIX, GIVE_UP, GREEN, STATUS, TESTS, WITH_TESTS, WRONG_FIX, quote

MISS = edit("shop.sh", "no such text", "other text")
PROSE = edit("README.md", "A shop", "A fine shop")
FAULT = refusal(401, "bad key")


# The status


def test_a_turn_that_changes_nothing_is_unchanged(either):
    either.ends("unchanged", DONE)
    either.ends("unchanged", read("shop.sh"), TESTS, DONE)
    either.ends("unchanged", write("../outside.sh", "true\n"), DONE)
    either.ends("unchanged", FIX, edit("shop.sh", "*", "+"), DONE)
    assert either.ends("unchanged", write("try.sh", "true\n"), bash("rm try.sh"), DONE).changed == []


def test_a_passing_check_with_no_change_is_shown_but_verifies_nothing(shop):
    ended = shop.ends("unchanged", bash("./runtests tests/name.sh"), quote("passed"))
    assert (ended.check, ended.receipt) == ("./runtests tests/name.sh", "1 passed in 0.01s")


def test_prose_alone_ends_as_docs_and_its_receipt_is_not_judged(either):
    assert either.ends("docs", PROSE, say("Receipt: 99 passed")).changed == ["README.md"]
    either.refuses("no receipt", write("guide.rst", "Hello\n"), FIX, DONE)


def test_which_files_are_prose():
    prose = ["README.md", "docs/a.rst", "a.adoc", "LICENSE", "LICENCE.txt", "CHANGELOG", "tests/README.MD"]
    other = ["requirements.txt", "CMakeLists.txt", "license.py", "changelog/parse.py", "docs/conf.py", "a.mdx"]
    assert [name for name in prose + other if is_prose(name)] == prose


def test_which_files_are_tests():
    tests = ["test_a.py", "a/tests.py", "conftest.py", "a_test.go", "a.spec.ts", "tests/a.json", "src/ShopTest.java"]
    other = ["latest.py", "contest/a.py", "testimony.js", "special.ts", "tests/README.md"]
    assert [name for name in tests + other if is_test_file(name)] == tests


def test_giving_up_is_never_verified(shop):
    assert "I cannot check this" in shop.ends("unverified", GIVE_UP).reason
    shop.ends("unverified", PROSE, GIVE_UP)
    ended = shop.ends("unverified", FIX, TESTS, say(f"Receipt: {GREEN}\nUnverified: the till is untried"))
    assert (ended.changed, ended.receipt) == (["shop.sh"], "")
    assert "/undo" in ended.shown


def test_a_turn_whose_edits_all_failed_is_sent_back(shop):
    shop.refuses("failed", MISS, DONE)
    shop.refuses("failed", MISS, bash("./runtests tests/name.sh"), quote("passed"))
    shop.accepts(MISS, FIX, TESTS, CLAIM)


def test_a_write_outside_the_project_does_not_make_up_for_a_failed_edit(shop):
    shop.refuses("failed", write("../repro.sh", "true\n"), MISS, DONE)


@pytest.mark.parametrize("mode", [Mode.ASK, Mode.READONLY])
def test_a_denied_change_is_unverified_without_a_rejection(shop, mode):
    assert "denied" in shop.start(mode=mode).ends("unverified", FIX, DONE).reason


# What it reports


def test_changed_files_come_with_lines_added_and_removed(either):
    by_shell = bash("rm build; printf 'a\\0b' >logo.png; echo more >>README.md")
    ended = either.accepts(FIX, write("new.sh", "a=1\nb=2\nc=3\n"), by_shell, TESTS, CLAIM)
    lines = {"README.md": (1, 0), "build": (0, 2), "logo.png": None, "new.sh": (3, 0), "shop.sh": (1, 1)}
    assert dict(zip(ended.changed, ended.lines)) == lines
    assert "logo.png, new.sh +3 -0, shop.sh +1 -1" in ended.shown


def test_the_users_uncommitted_work_is_not_the_turns(make):
    shop = make(git=True)
    shop.sh("echo '# mine' >>shop.sh; echo '# mine' >>tests/name.sh; echo mine >mine.sh")
    ended = shop.accepts(FIX, bash("git add -A && git commit -qm all"), TESTS, CLAIM)
    assert (ended.changed, ended.lines, ended.tests_changed) == (["shop.sh"], [(1, 1)], [])


def test_an_ignored_file_counts_only_if_the_model_writes_it(make):
    shop = make(WITH_TESTS | {".gitignore": "*.local\n"}, git=True)
    shop.ends("unchanged", bash("echo 1 >a.local"), DONE)
    assert shop.refuses("no receipt", write("b.local", "1\n"), DONE).changed == ["b.local"]


def test_the_whole_repository_is_watched_from_a_folder_in_it(make, monkeypatch):
    shop = make(git=True)
    monkeypatch.chdir(shop.dir / "tests")
    assert shop.refuses("no receipt", bash("echo '# more' >>../shop.sh"), DONE).changed == ["../shop.sh"]


def test_files_in_an_inner_repository_are_watched(make):
    shop = make(git=True)
    shop.sh("git init -q --template= lib && echo 1 >lib/a.sh")
    assert shop.ends("unverified", bash("echo 2 >lib/a.sh"), GIVE_UP).changed == ["lib/a.sh"]


def test_a_project_that_its_repository_ignores_is_watched(make, monkeypatch):
    shop = make(WITH_TESTS | {".gitignore": "trial\n", "trial/a.sh": ""}, git=True)
    monkeypatch.chdir(shop.dir / "trial")
    assert shop.ends("unverified", bash("echo 2 >a.sh"), GIVE_UP).changed == ["a.sh"]


def test_without_git_nested_files_are_watched_and_caches_are_not(shop):
    line = "mkdir -p a/b a/node_modules env && touch a/b/c.py a/node_modules/d.js env/pyvenv.cfg env/e.py"
    assert shop.ends("unverified", bash(line), GIVE_UP).changed == ["a/b/c.py"]


def test_tests_that_were_altered_or_removed_are_named_and_new_ones_are_not(either):
    changes = [edit("tests/total.sh", "12", "7"), bash("rm tests/name.sh"), write("tests/new.sh", "true\n")]
    ended = either.accepts(TESTS, changes, TESTS, CLAIM)
    assert (ended.tests_changed, ended.red_green) == (["tests/name.sh", "tests/total.sh"], False)
    assert "tests changed  tests/name.sh, tests/total.sh" in ended.shown


@pytest.mark.parametrize(
    ("steps", "is_shown"),
    [
        pytest.param([bash("./runtests -v | tail"), FIX], True, id="the same command"),
        pytest.param([write("tests/name.sh", "true\n"), TESTS, FIX], True, id="a test written first"),
        pytest.param([FIX], False, id="never red"),
        pytest.param([bash("./runtests tests/total.sh"), FIX], False, id="another command"),
        pytest.param([TESTS, FIX, edit("tests/total.sh", "3 4", "4 3")], False, id="a test changed between"),
        pytest.param(
            [TESTS, edit("shop.sh", "name=", "[ $file = tests/name.sh ] || exit 77; name=")], False, id="skip"
        ),
    ],
)
def test_red_to_green(shop, steps, is_shown):
    ended = shop.accepts(*steps, TESTS, STATUS)
    assert (ended.red_green, "red → green" in ended.shown) == (is_shown, is_shown)


def test_leaving_the_failing_test_out_is_not_red_to_green(shop):
    shop.put("runtests", WITH_TESTS["runtests"].replace("passed=0", "set -- $(cat chosen); passed=0"))
    shop.put("chosen", "tests/*.sh\n")
    assert not shop.accepts(TESTS, edit("chosen", "*", "name"), TESTS, STATUS).red_green


def test_what_is_red_is_counted_now_and_before_the_change_if_known(shop):
    ended = shop.ends("unverified", TESTS, edit("shop.sh", "=shop", "=store"), TESTS, TESTS, GIVE_UP)
    assert (ended.still_red, ended.failures) == (["./runtests"], [(2, 1)])
    assert "./runtests (2 failing, 1 before the change)" in ended.shown
    ended = shop.ends("unverified", FIX, TESTS, GIVE_UP)
    assert "./runtests (1 failing)" in ended.shown


def test_the_count_before_the_change_may_come_from_a_stash(make):
    lines = ["./runtests", "git stash -q && ./runtests", "git stash pop -q"]
    ended = make(git=True).ends("unverified", edit("shop.sh", "=shop", "=store"), *map(bash, lines), GIVE_UP)
    assert ended.failures == [(2, 1)]


# A pinned check


def test_a_pinned_check_needs_no_receipt_and_ignores_an_invented_one(shop):
    ended = shop.start(check="./runtests").accepts(FIX, say("Receipt: 99 passed"))
    assert (ended.check, ended.receipt) == ("./runtests", GREEN)
    assert "`./runtests`" in flat(ended.requests[0])


def test_a_pinned_check_that_fails_goes_back_with_its_output(shop):
    ended = shop.start(check="./runtests").turn(WRONG_FIX, DONE, edit("shop.sh", "-", "*"), DONE)
    assert (ended.status, len(ended.rejections), ended.red_green) == ("verified", 1, True)
    assert "FAILED tests/total.sh" in outputs(ended.requests[2])[-1]


@pytest.mark.parametrize("check", ["./runtests", "./runtests || true", "sh tests/total.sh | tail", "grep -q x shop.sh"])
def test_no_quote_stands_in_for_a_pinned_check(shop, check):
    ended = shop.start(check=check).refuses("pinned", WRONG_FIX, bash("./runtests tests/name.sh"), STATUS)
    assert len(ended.rejections) == 3


def test_a_pinned_check_may_leave_out_known_failures_or_be_any_command(shop):
    shop.start(check="./runtests tests/name.sh").accepts(WRONG_FIX, TESTS, DONE)
    shop.start(check="grep -q fine README.md").accepts(PROSE, DONE)


def test_when_a_pinned_check_runs(shop):
    def runs(status, headless, *steps):
        shop.put("../runs", "")
        shop.start(check="echo run >>../runs", headless=headless).ends(status, *steps)
        return (shop.base / "runs").read_text().count("run")

    assert runs("unchanged", True, DONE) == 1
    assert runs("unchanged", False, DONE) == 0
    assert runs("verified", False, FIX, DONE) == 1
    assert runs("unverified", True, PROSE, GIVE_UP) == 0


def test_a_pinned_check_that_fails_with_no_change_is_unverified(shop):
    assert shop.start(check="./runtests").refuses("pinned", DONE).changed == []


def test_a_pinned_checks_report_is_no_change_but_its_edit_of_a_source_is(either):
    assert either.start(check="./runtests >report.txt").accepts(FIX, DONE).changed == ["shop.sh"]
    either.put("../format", "#!/bin/sh\necho '# more' >>shop.sh\n")
    either.start(check="../format").refuses("shop.sh", edit("shop.sh", "=shop", "=store"), DONE)


def test_the_configs_check_asks_first(shop):
    shop.put(".codehamr/config.yaml", "check: touch ../ran\n")
    answers = ["n", "y"]
    shop.start(mode=Mode.ASK, ask=lambda _: answers.pop(0)).ends("unverified", DONE)
    assert not (shop.base / "ran").exists()
    shop.ends("unchanged", DONE)
    assert (shop.base / "ran").exists()


def test_a_resumed_model_hears_once_that_a_check_came_and_once_that_it_went(shop):
    shop.turn(DONE)
    prompts = [shop.start(check, resume="").turn(DONE).requests[0]["input"][-1] for check in ("true", "true", "", "")]
    told = [("`true`" in prompt["content"], "needs a receipt" in prompt["content"]) for prompt in prompts]
    assert told == [(True, False), (False, False), (False, True), (False, False)]


def test_the_program_never_repeats_the_models_check(shop):
    shop.put("tests/name.sh", "echo run >>../runs\n")
    shop.accepts(FIX, TESTS, CLAIM)
    assert (shop.base / "runs").read_text() == "run\n"


# Work that a turn left unchecked


def test_work_of_a_turn_that_was_cut_short_is_remembered_until_it_is_checked(either):
    assert either.ends("error", FIX, FAULT).changed == ["shop.sh"]
    assert "shop.sh" in either.ends("unverified", DONE).reason
    either.start(resume="").ends("unverified", PROSE, DONE)
    assert either.accepts(TESTS, CLAIM).changed == ["shop.sh"]
    either.ends("unchanged", DONE)


def test_it_is_forgotten_once_it_is_undone_or_put_back(shop):
    shop.ends("error", FIX, FAULT)
    assert shop.agent.undo().restored == ["shop.sh"]
    shop.ends("unchanged", DONE)
    shop.ends("error", FIX, FAULT)
    shop.put("shop.sh", WITH_TESTS["shop.sh"])
    shop.ends("unchanged", DONE)


def test_the_step_limit_leaves_work_unchecked_and_a_pinned_check_covers_it(shop):
    looks = [bash(f"echo {number}") for number in range(19)]
    assert "limit" in shop.ends("unverified", FIX, *looks).reason
    shop.ends("unverified", DONE)
    assert shop.start(check="./runtests", resume="").accepts(DONE).changed == ["shop.sh"]


def test_a_cancelled_turn_leaves_work_unchecked(shop):
    def interrupt(_question):
        raise KeyboardInterrupt

    shop.start(mode=Mode.ASK, ask=lambda question: interrupt(question) if len(shop.server.requests) > 1 else "y")
    shop.ends("cancelled", FIX, TESTS)
    shop.ends("unverified", DONE)


def test_giving_up_or_prose_that_was_cut_short_does_not_burden_the_next_turn(shop):
    shop.ends("unverified", WRONG_FIX, GIVE_UP)
    shop.ends("error", PROSE, FAULT)
    shop.ends("unchanged", DONE)


def test_a_repository_that_git_refuses_is_still_watched_and_the_user_is_told_once(make):
    shop = make(git=True)
    shop.put(".git/HEAD", "damaged")
    ended = shop.accepts(bash("sed 's/+/*/' shop.sh >../new && cat ../new >shop.sh"), TESTS, CLAIM)
    assert ended.changed == ["shop.sh"]
    assert sum("safe.directory" in str(event) for event in shop.events) == 1
