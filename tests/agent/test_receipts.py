"""The five rules: no false claim stands, and no honest habit costs a step."""

import pytest

from codehamr import NOTE
from server import bash, edit, outputs, say, write
from turns import CLAIM, DONE, FIX, GREEN, STATUS, TESTS, WITH_TESTS, WITHOUT_TESTS, WRONG_FIX, quote

ONE_TEST = bash("./runtests tests/name.sh")
SED_FIX = "sed 's/+/*/' shop.sh >../new && cat ../new >shop.sh"


# 1. The quote


def test_a_change_without_a_receipt_is_sent_back_and_can_be_made_good(shop):
    ended = shop.turn(FIX, DONE, TESTS, CLAIM)
    assert (ended.status, len(ended.rejections)) == ("verified", 1)
    note = outputs(ended.requests[2])[-1].partition(NOTE)[2]
    assert "no receipt" in note and "Receipt:" in note and "Unverified:" in note


def test_an_invented_receipt_ends_the_turn_after_three_rejections(shop):
    ended = shop.refuses("in no command output", FIX, CLAIM)
    assert (len(ended.rejections), len(ended.requests)) == (3, 5)


def test_a_receipt_from_an_earlier_turn_is_void(shop):
    shop.accepts(FIX, TESTS, CLAIM)
    shop.refuses("in no command output", edit("shop.sh", "*", "-"), CLAIM)


def test_a_receipt_is_judged_when_nothing_changed(shop):
    shop.refuses("in no command output", CLAIM)
    shop.refuses("failed", TESTS, quote("1 passed"))


def test_the_verdict_shows_the_summary_whichever_line_is_quoted(shop):
    ended = shop.accepts(FIX, bash("cd . && ./runtests 2>&1 | tail -5"), quote("name.sh is fine"))
    assert (ended.check, ended.receipt) == ("./runtests", GREEN)


def test_a_silent_check_is_quoted_by_its_status_line(make):
    ended = make(WITHOUT_TESTS).accepts(FIX, bash("./build"), bash("ls"), STATUS)
    assert (ended.check, ended.receipt) == ("./build", "[exit status 0]")


def test_the_verdict_never_shows_words_that_the_model_echoed(make):
    ended = make(WITHOUT_TESTS).accepts(FIX, bash("./build && echo '99 passed in 0.01s'"), quote("99"))
    assert ended.receipt == "[exit status 0]"


# 2. It is a check


@pytest.mark.parametrize("line", [f"echo '{GREEN}'", "cat old.txt", "python3 -c 'print(open(\"old.txt\").read())'"])
def test_printing_proves_nothing(make, line):
    make(WITHOUT_TESTS | {"old.txt": GREEN}).refuses("not from a check", WRONG_FIX, bash(line), CLAIM)


def test_a_project_with_tests_is_verified_by_a_test_run(shop):
    shop.refuses("has tests", WRONG_FIX, bash("./build"), STATUS)


def test_an_old_log_beside_a_build_is_no_test_run(shop):
    shop.put("old.txt", f"{GREEN}\n")
    shop.refuses("has tests", WRONG_FIX, bash("./build && cat old.txt"), CLAIM)


@pytest.mark.parametrize("changed", ["src/lib.rs", "src/other.rs"])
def test_rust_has_its_tests_in_its_sources(make, changed):
    shop = make(WITHOUT_TESTS | {"src/lib.rs": "// old\n#[test]\nfn adds() {}\n", "src/other.rs": "// old\n"})
    shop.refuses("has tests", edit(changed, "old", "new"), bash("./build"), STATUS)


def test_a_script_that_asserts_stands_for_a_test_run(shop):
    script = "import os; assert os.popen('. ./shop.sh; total 3 4').read() == '12\\n'; print('it is twelve')"
    assert shop.accepts(FIX, bash(f'python3 -c "{script}"'), quote("twelve")).receipt == "it is twelve"


def test_a_wrapper_of_any_name_is_a_test_run_if_it_prints_a_summary(shop):
    shop.put("ci", "#!/bin/sh\n./runtests\n")
    shop.accepts(FIX, bash("./ci"), CLAIM)
    shop.accepts(bash("cat >repro.sh <<EOF\n./runtests\nEOF\nsh repro.sh"), CLAIM)


def test_another_check_will_do_only_while_every_runner_tried_is_missing(shop):
    missing = bash("absent-test-runner")
    shop.accepts(FIX, missing, bash("./build"), STATUS)
    shop.refuses("has tests", edit("shop.sh", "*", "-"), missing, TESTS, bash("./build"), STATUS)


def test_a_run_that_passed_no_test_is_no_check(shop):
    shop.put("tests/later.sh", "exit 77\n")
    shop.refuses("passed no test", WRONG_FIX, bash("./runtests tests/later.sh"), quote("skipped"))


# 3. It passed


@pytest.mark.parametrize("after", ["", " | tail -3", "; true", " | grep name.sh", "; ./runtests tests/name.sh"])
def test_a_passing_line_of_a_failing_run_is_no_receipt(shop, after):
    shop.refuses("failed", WRONG_FIX, bash(f"./runtests{after}"), quote("name.sh is fine"))


def test_a_check_with_an_unknown_result_is_no_receipt_and_the_model_hears_it_first(shop):
    ended = shop.refuses("unknown result", FIX, bash("./runtests || true"), CLAIM)
    assert "unknown result" in outputs(ended.requests[2])[-1]


def test_another_check_that_failed_in_the_call_spoils_it(shop):
    shop.refuses("failed", FIX, bash("sh -n absent.sh; echo status $?; ./runtests"), CLAIM)


# 4. It is fresh


@pytest.mark.parametrize(
    ("name", "later"),
    [
        ("shop.sh", edit("shop.sh", "*", "-")),
        ("extra.sh", write("extra.sh", "true\n")),
        ("tests/total.sh", bash("rm tests/total.sh")),
        ("shop.sh", bash("echo '# more' >>shop.sh")),
    ],
    ids=["edit", "new file", "removal", "shell"],
)
def test_a_later_change_makes_a_check_stale(either, name, later):
    either.refuses(f"{name} changed after", FIX, TESTS, later, CLAIM)


def test_what_leaves_the_content_alone_leaves_a_check_fresh(either):
    harmless = [
        edit("README.md", "A shop", "A fine shop"),
        write("CHANGELOG", "Fixed.\n"),
        edit("shop.sh", "*", "-"),
        edit("shop.sh", "-", "*"),
        bash("touch shop.sh debug.log ../outside.sh; mkdir __pycache__; touch __pycache__/shop.pyc"),
    ]
    assert either.accepts(FIX, TESTS, harmless, CLAIM).changed == ["CHANGELOG", "README.md", "shop.sh"]


@pytest.mark.parametrize(
    "lines",
    [
        ["git commit -qam fix"],
        ["git stash -q && ./runtests; git stash pop -q"],
        ["git stash -q", "./runtests", "git stash pop -q"],
        ["git stash -q && ./runtests | tail", "git stash pop -q"],
        ["git stash -q", "./runtests; git stash pop -q"],
    ],
    ids=" / ".join,
)
def test_a_commit_or_a_stash_and_pop_is_harmless(make, lines):
    ended = make(git=True).accepts(FIX, TESTS, *map(bash, lines), CLAIM)
    assert (ended.changed, ended.still_red) == (["shop.sh"], [])


def test_a_pass_on_stashed_files_says_nothing_of_the_change(make):
    shop = make(git=True)
    line = "git stash -q && ./runtests tests/name.sh && git stash pop -q"
    shop.refuses("both before and after", edit("shop.sh", "=shop", "=store"), bash(line), quote("1 passed"))


def test_a_failure_on_stashed_files_is_not_red_beside_a_second_run(make):
    line = "git stash -q && ./runtests; git stash pop -q && ./runtests"
    assert make(git=True).turn(FIX, bash(line), CLAIM).still_red == []


def test_a_write_in_the_same_call_is_fine_before_the_check_and_not_after(either):
    either.accepts(bash(f"{SED_FIX} && ./runtests"), CLAIM)
    either.refuses("shop.sh changed after", bash("./runtests && echo '# more' >>shop.sh"), CLAIM)


def test_a_scratch_file_may_be_removed_afterwards(either):
    ended = either.accepts(write("repro.sh", "true\n"), FIX, TESTS, bash("rm repro.sh"), CLAIM)
    assert ended.changed == ["shop.sh"]


def test_a_file_that_the_change_mentions_is_no_scratch_file(shop):
    moved = [write("helper.sh", "name=shop\n"), edit("shop.sh", "name=shop", ". ./helper.sh")]
    shop.refuses("helper.sh changed after", FIX, moved, TESTS, bash("rm helper.sh"), CLAIM)


def test_a_checks_own_output_is_no_change_in_this_turn_or_the_next(either):
    report = bash("./runtests | tee report.txt")
    assert either.ends("unchanged", report, DONE).changed == []
    assert either.accepts(FIX, report, CLAIM).changed == ["shop.sh"]
    either.ends("unchanged", bash("rm report.txt"), DONE)


def test_a_test_run_that_rewrites_a_tracked_file_is_stale(make):
    shop = make(WITH_TESTS | {"tests/name.sh": "echo new >>snapshot.txt\n", "snapshot.txt": ""}, git=True)
    shop.refuses("snapshot.txt changed after", FIX, TESTS, CLAIM)


def test_a_source_that_a_script_rewrites_is_not_its_own_output(either):
    either.put("../update_tests.sh", "echo 'total() { echo 0; }' >shop.sh\n")
    either.refuses("shop.sh changed after", bash(SED_FIX), TESTS, bash("sh ../update_tests.sh"), CLAIM)


def test_what_a_generator_writes_after_the_tests_is_a_change(shop):
    shop.put("generate", "#!/bin/sh\necho true >client.sh\n")
    shop.refuses("client.sh changed after", FIX, bash("./runtests && ./generate"), CLAIM)


def test_what_the_user_saves_asks_for_no_receipt_but_makes_one_stale(either):
    def saved_before(step):
        return lambda _: either.put("mine.sh", f"# {len(either.server.hits)}\n") or step

    either.ends("unchanged", bash("./build"), saved_before(bash("./build")), saved_before(DONE))
    either.refuses("mine.sh changed after", FIX, TESTS, saved_before(CLAIM))


# 5. Nothing is red


def test_a_narrower_pass_does_not_hide_a_failure_and_the_model_is_told_once(shop):
    ended = shop.refuses("tests fail in `./runtests`", WRONG_FIX, TESTS, ONE_TEST, quote("1 passed"))
    assert (len(ended.rejections), ended.still_red) == (1, ["./runtests"])


def test_a_failure_after_the_quoted_pass_is_red_too(shop):
    shop.refuses("tests fail", WRONG_FIX, ONE_TEST, TESTS, quote("status 0"))


def test_a_failure_is_forgotten_once_the_same_command_passes(shop):
    shop.put("tests/name.sh", "[ -e ../ready ]\n")
    shop.accepts(FIX, bash("./runtests -v | tail"), bash("touch ../ready"), TESTS, CLAIM)


def test_a_failure_on_earlier_files_is_not_red(shop):
    shop.accepts(WRONG_FIX, TESTS, edit("shop.sh", "-", "*"), bash("./runtests tests/total.sh"), quote("1 passed"))


def test_a_run_that_could_not_start_is_not_red(shop):
    shop.accepts(FIX, bash("./runtests tests/mistyped.sh"), TESTS, CLAIM)


@pytest.mark.parametrize("line", ["./runtests tests/trial.sh", "./runtests"])
def test_a_failing_scratch_test_goes_with_its_file(shop, line):
    trial = write("tests/trial.sh", "false\n"), bash(line), bash("rm tests/trial.sh")
    shop.accepts(FIX, *trial, bash("./runtests tests/total.sh"), quote("1 passed"))


def test_a_scratch_test_does_not_take_other_failures_along(shop):
    both = write("tests/trial.sh", "false\n"), bash("./runtests tests/trial.sh tests/total.sh")
    shop.refuses("tests fail", WRONG_FIX, *both, ONE_TEST, bash("rm tests/trial.sh"), quote("1 passed"))


@pytest.mark.parametrize("tidying", [bash("rm test.sh"), write("NOTES.md", "Done.\n")], ids=["a scratch file", "prose"])
def test_tidying_up_does_not_clear_a_failure(shop, tidying):
    steps = WRONG_FIX, write("test.sh", "true\n"), TESTS, ONE_TEST, tidying, quote("1 passed")
    shop.refuses("tests fail", *steps)


def test_giving_up_after_a_rejection_ends_the_turn(shop):
    ended = shop.turn(WRONG_FIX, TESTS, ONE_TEST, quote("1 passed"), say("Unverified: total is still wrong"))
    assert (ended.status, ended.still_red) == ("unverified", ["./runtests"])
    assert "total is still wrong" in ended.reason
