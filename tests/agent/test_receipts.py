"""No false claim stands, and no honest habit costs a step."""

import shutil

import pytest

from project import ANSWER, CLAIM, FIX, GIVE_UP, GREEN, RUN_TEST, TEST, WRONG_FIX, Project, quote_status
from server import bash, edit, flat, outputs, read, say, write

SED_FIX = "sed -i.bak 's/price + count/price * count/' shop.py && rm shop.py.bak"
COMPILE = "python3 -B -c 'import shop'"


def accepted(project, *steps, **options):
    result = project.run(*steps, **options)
    assert (result.code, result.verdict["status"]) == (0, "verified"), result
    assert len(project.server.requests) == len(steps), result
    return result.verdict


def refused(project, *steps, **options):
    result = project.run(*steps, **options)
    assert (result.code, result.verdict["status"], result.verdict["receipt"]) == (3, "unverified", ""), result
    assert len(project.server.requests) == len(steps) + 3
    note = project.server.requests[-1]["input"][-1]["content"]
    assert note.startswith("[codehamr]")
    return note


def quote(piece):
    """Copies the last output line that holds `piece`, as a model would."""
    return lambda request: say("Receipt: " + [row for row in outputs(request)[-1].split("\n") if piece in row][-1])


# Each line runs the test. It must be a receipt when the test passes, and never when it fails.
SHAPES = [
    "{t} 2>&1 | tail -n 3",
    "{t} 2>&1 | head -n 50",
    "{t} 2>&1 | grep -v noise | sort | sed -n 1,9p",
    "{t} | tee log.txt",
    "({t}) > log.txt 2>&1; cat log.txt",
    "{{ {t}; echo done; }} > log.txt; cat log.txt",
    "find . -name 'test_*.py' -exec python3 {{}} +",
    "cat <<END | python3 -\nimport runpy\nrunpy.run_path('test_shop.py', run_name='__main__')\nEND",
    "cat test_shop.py | python3",
    "python3 -mtest_shop",
    "{t} > log.txt 2>&1; cat log.txt; rm log.txt",
    "{t} || true",
    "{t} || echo broken",
    "{t}; echo status $?",
    "{t}; exit 0",
    "{t}\necho done",
    "{t} && echo yes || echo no",
    "if {t}; then echo yes; else echo no; fi",
    "! {t}; true",
    "({t}); true",
    "(cd . && {t}) 2>&1 | tail -n 3",
    "({t}; true) | cat",
    "{t}; (true)",
    "{t} | (cat; true)",
    "{{ {t}; }} 2>&1 | cat",
    "{t} | while read line; do echo $line; done",
    'out=$({t} 2>&1); echo "$out"',
    'echo "$({t} 2>&1 | tail -n 3)"',
    "for n in 1 2; do {t}; done; true",
    "{t} | cat; for f in $(ls); do :; done",
    "{t} | cat; case a in a) true;; esac",
    "grep absent shop.py; ls missing | head -1; {t}; grep absent shop.py; true",
    "set -euo pipefail; {t} | cat",
    "set -x; IFS=; {t} | cat",
    "export A=1; B=$(pwd) env C=3 nice -n 5 {t}; true",
    "time {t} | cat",
    "sleep 2 & {t} | cat",
    "(sleep 2; true) & sleep 0.1; {t}; kill $!",
    "trap 'echo bye' EXIT; {t} | cat",
    "run() {{ {t}; return 0; }}; run",
    "eval '{t}'; true",
    "bash -c 'cd . && {t}'; true",
    'sh -c "{t}" | cat',
    "timeout -s INT 60 sh -c '{t} < /dev/null'",
    "exec {t}",
    "echo test_shop.py | xargs python3 -B | cat",
    "cat <<'END' >/dev/null\nsome | text; false\nEND\n{t}; true",
    "echo 'false; true' > ../env.sh; . ../env.sh; {t}; true",
]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_passing_check_counts_in_any_shape(project, shape):
    accepted(project, FIX, bash(shape.format(t=TEST)), CLAIM)


BLIND_SHAPES = [
    "sh -c '{t} || true'",
    "bash -lc '{t} | cat'",
    "bash <<'END'\n{t}\ntrue\nEND",
    "eval '{t} | cat'",
    "run() {{ {t} | cat; }}; run",
    "( ({t}) | cat); true",
    '{t} | cat; while read f; do :; done <<< "$(ls)"',
    "{t} & wait",
    "{t} | cat & wait",
    "({t}; true) & wait",
    "cat <({t})",
    "nohup sh -c '{t}; true' 2>&1",
    "ls test_*.py | xargs -I {{}} sh -c 'python3 {{}} | tail'",
    "bash -c '{t} < /dev/null | tail'",
    "timeout -s INT 60 bash -c '{t} | tail'",
    "env -u node sh -c '{t} | tail'",
    "trap - EXIT; {t} | cat",
]


@pytest.mark.parametrize("shape", SHAPES + BLIND_SHAPES)
def test_a_failing_check_counts_in_no_shape(project, shape):
    refused(project, WRONG_FIX, bash(shape.format(t=TEST)), quote_status)


@pytest.mark.parametrize(
    "line",
    [
        "echo '{g}'",
        "/bin/echo '{g}'",
        "printf '%s\\n' '{g}'",
        "env A=1 timeout 5 echo '{g}'",
        "cat <<END\n{g}\nEND",
        "grep -o '{g}' test_shop.py",
        "sed -n '$p' test_shop.py",
        "awk 'BEGIN {{ print \"{g}\" }}'",
        "git show HEAD:test_shop.py",
        "sh -c \"echo '{g}'\"",
        "python3 -c \"print('{g}')\"",
        "python3 -c \"import sys; text = '{g}'; sys.stdout.write(text); sys.exit(0)\"",
        "python3 -c \"print(open('test_shop.py').read())\"",
        "python3 - <<'END'\nprint('{g}')\nEND",
        "python3 -c \"print('{g}' if 7 < 12 else 'no')\"",
        "env -u A python3 -c \"print('{g}')\"",
        "python3 -c \"import os, yaml; yaml.dump(1, open(os.path.join('.', 'a'), 'w')); print('{g}')\"",
        "perl -e 'print \"{g}\"'",
        "python3 --version && echo '{g}'",
        "python3 -c 'import yaml; print(yaml.__version__)' && echo '{g}'",
        "python3 -m pip list >/dev/null 2>&1; echo '{g}'",
        "python3 -m pytest --collect-only -q -p no:cacheprovider; echo '{g}'",
        "python3 -m nox --list; echo '{g}'",
        "python3 -W ignore -c \"print('{g}')\"",
        "test -f shop.py && [[ -s shop.py ]] && (( 1 )) && echo '{g}'",
        "command -v python3 && echo '{g}'",
        "fake() {{ echo '{g}'; }}; fake",
        "echo '{g}' # python3 test_shop.py",
        "true || python3 test_shop.py; echo '{g}'",
        "echo '{g}'; python3 -B -c 'import shop'",
        "python3 -c \"import datetime; lines = ['{g}']; print(sorted(lines)[0].lower())\"",
        'python3 -c "print(\\"{g}\\")"',
        "echo \"print('{g}')\" | python3",
        "cat <<END | python3 -\nprint('{g}')  # import shop\nEND",
        "python3 -c \"print('import shop'); print('{g}')\"",
    ],
)
def test_printing_and_looking_prove_nothing(project, line):
    refused(project, WRONG_FIX, bash(line.format(g=GREEN)), CLAIM)


@pytest.mark.parametrize(
    "reply",
    [
        "Done. Receipt: {g}",
        "**Receipt:** {g}",
        "**Receipt**: **{g}**",
        'RECEIPT: "{g}"',
        "- receipt: `{g}`.",
        "### Receipt:\n\n> {g}",
        "Receipt: {g}.",
        "Receipt: <{g}>",
        "Receipt: `python3 test_shop.py` printed `{g}`",
        "Receipt:\n```text\n$ python3 test_shop.py\nchecking totals\n{g}\n```\nThat is all.",
        "```\nReceipt: {g}\n```",
        "Receipt: totals are right",
        "✅ Receipt: {g}",
        "Receipt: {g} (python3 test_shop.py)",
        "Receipt: {g} ✅",
        "Receipt: python3 test_shop.py → {g}",
        "It works (Receipt: {g}).",
        "## Receipt\n{g}",
        "Receipt:\n- Command: `python3 test_shop.py`\n- Output: {g}",
        "Receipt:\n$ python3 test_shop.py\n{g}",
        "• **Receipt:** {g}",
        "Done — Receipt: {g}",
        "Receipt:\n~~~\n{g}\n~~~",
        "Receipt:\n```\npython3 -B test_shop.py\n{g}\n```",
        "Receipt: `python3 -B test_shop.py`\n{g}",
        "Receipt: [exit status 0]",
        "Receipt: {g}\nUnverified: none",
        "<think>\nI end with a receipt, or with\nUnverified: <the reason>\n</think>\nReceipt: {g}",
        "It passed, so not\nUnverified: <the reason>\n</think>\n\nReceipt: {g}",
    ],
)
def test_the_dress_of_a_quote_does_not_matter(project, reply):
    accepted(project, FIX, RUN_TEST, say(reply.format(g=GREEN)))


@pytest.mark.parametrize(
    "reply",
    [
        "Receipt: All totals are right",
        "Receipt: right",
        "Receipt:",
        "Receipt:\n```\n9 passed\nall totals are right\n```",
    ],
)
def test_a_quote_is_compared_exactly(project, reply):
    assert "no command output" in refused(project, FIX, RUN_TEST, say(reply))


@pytest.mark.parametrize(
    "after",
    [
        [edit("shop.py", "price * count", "price / count")],
        [write("extra.py", "x = 1\n")],
        [bash("rm test_shop.py")],
        [bash("git checkout -q shop.py")],
        [bash("git stash -q")],
        [bash("chmod +x shop.py")],
        [bash("{ echo '# x'; } >> shop.py")],
        [bash("python3 -c \"open('new.py', 'w').write('x')\"")],
        [edit("shop.py", "price * count", "0"), edit("shop.py", "return 0", "return price * count")],
    ],
)
def test_any_later_change_makes_a_check_stale(project, after):
    assert "changed after" in refused(project, FIX, RUN_TEST, *after, CLAIM)


@pytest.mark.parametrize(
    "line",
    [
        "{t}; echo '# x' >> shop.py",
        "{t} && rm test_shop.py",
        "{t}; touch a.py; {c}",
        "{t} | tail; cat <<END | tee conftest.py\nx = 1\nEND",
        "{t} && {{ echo 'def f():'; echo ' pass'; }} > conftest.py",
        "{t}; if true; then echo 'x = 1'; fi > conftest.py",
        "{t}; for n in 1 2; do echo $n; done > conftest.py",
        "{t} | sed -n 1,5p; sed s/a/b/ shop.py > conftest.py",
        "{t} | tee /dev/null; tee conftest.py <<END\nx = 1\nEND",
        pytest.param("{t}; echo '" + "x = 1\n" * 1400 + "' > conftest.py", id="a long echo"),
    ],
)
def test_a_change_later_in_the_same_call_makes_it_stale(project, line):
    refused(project, FIX, bash(line.format(t=TEST, c=COMPILE)), CLAIM)


@pytest.mark.parametrize(
    "after",
    [
        "git commit -qam fix",
        "touch shop.py",
        "sed -i.bak 's/absent/x/' shop.py; rm shop.py.bak",
        "mkdir -p __pycache__ node_modules/a && touch __pycache__/x node_modules/a/b debug.log ../outside",
        "mkdir node_modules && touch node_modules/a.js && git add -A . ':!.codehamr' && git commit -qm fix",
    ],
)
def test_what_changes_no_project_file_leaves_a_check_fresh(project, after):
    project.put(".gitignore", "*.log\n")
    assert accepted(project, FIX, RUN_TEST, bash(after), CLAIM)["changed"] == ["shop.py"]


@pytest.mark.parametrize("git", [True, False])
def test_changes_just_before_a_check_in_one_call_are_fine(tmp_path, server, git):
    project = Project(tmp_path.resolve(), server, git)
    project.put("old.txt", "x")
    line = f"{SED_FIX}; rm old.txt; python3 test_shop.py > report.txt; cat report.txt"
    assert accepted(project, bash(line), bash(line.partition("old.txt; ")[2]), CLAIM)["changed"] == [
        "old.txt",
        "shop.py",
    ]


def test_without_git_nested_files_are_watched_and_caches_are_not(tmp_path, server):
    project = Project(tmp_path.resolve(), server, git=False)
    line = "mkdir -p a/b a/node_modules env && touch a/b/c.py a/node_modules/d.js env/pyvenv.cfg env/e.py"
    assert project.run(bash(line), GIVE_UP).verdict["changed"] == ["a/b/c.py"]


def test_what_the_user_saves_asks_for_no_receipt_but_stales_one(project):
    def save_then(step):
        return lambda _: project.put("notes.txt", str(len(project.server.hits))) and step

    assert project.run(bash(COMPILE), save_then(bash(COMPILE)), save_then(ANSWER)).verdict["status"] == "unchanged"
    project.server.requests.clear()
    assert "notes.txt" in refused(project, FIX, RUN_TEST, save_then(CLAIM))


def test_the_whole_repository_and_its_submodules_are_watched(project):
    project.sh("mkdir -p app lib && git -C lib init -q && echo 1 > lib/a.txt && cp -r .codehamr app")
    result = project.run(bash("echo 2 > ../lib/a.txt; echo 2 >> ../shop.py"), GIVE_UP, cwd=project.dir / "app")
    assert result.verdict["changed"] == ["../lib/a.txt", "../shop.py"]


def test_a_project_that_its_repository_ignores_is_still_watched(project):
    project.sh("echo scratch > .gitignore && mkdir scratch && cp -r .codehamr scratch")
    assert project.run(bash("touch a.py"), GIVE_UP, cwd=project.dir / "scratch").verdict["changed"] == ["a.py"]


def test_a_red_test_outweighs_any_other_check(project):
    assert "test_shop.py" in refused(project, WRONG_FIX, RUN_TEST, bash(COMPILE), quote_status)


@pytest.mark.parametrize(
    ("red", "then"),
    [
        (TEST, "python3 -c \"import shop; print('quick test')\""),
        (TEST, "python3 - <<END\nimport shop  # a test\nEND"),
        (TEST, "python3 -m unittest || python3 -c 'import shop'"),
        (TEST, "python3 -m py_compile shop.py test_shop.py"),
        (TEST, "python3 -c 'import pytest, shop'"),
        (TEST, "python3 shop.py test.txt"),
        (TEST, "python3 -c 'import test_shop'"),
        ("for file in test_*.py; do python3 $file; done", COMPILE),
        (f"python3 -m nosuchtest; {TEST}", COMPILE),
        (f"(python3 -m nosuchtest || {TEST}) 2>&1 | tail", COMPILE),
        ("python3 -m pytest -q python -c setup.cfg", COMPILE),
        ("python3 test_cli.py", COMPILE),
    ],
)
def test_a_red_test_is_not_forgotten(project, red, then):
    project.put("setup.cfg", "")
    project.put("python/test_it.py", "def test_it(): assert False\n")
    project.put("test_cli.py", "import subprocess\nsubprocess.run(['python3', 'gone.py'], check=True)\n")
    assert "did not pass" in refused(project, WRONG_FIX, bash(red), bash(then), quote_status)


def test_a_piped_test_that_timed_out_is_red(project):
    hang = edit("shop.py", "return price + count", "while True: pass")
    assert "did not pass" in refused(project, hang, bash(f"{TEST} | tail", timeout=1), bash(COMPILE), quote_status)


def test_an_error_before_the_first_test_is_red(project):
    project.put("test_unit.py", UNITTEST + "    @classmethod\n    def setUpClass(cls): shop.total()\n")
    assert "did not pass" in refused(project, FIX, bash("python3 -m unittest test_unit"), bash(COMPILE), quote_status)


@pytest.mark.parametrize(
    "line",
    [
        "./bin/test",
        "python3 shop.py --dry-run",
        "python3 -m shop --list",
        "make clean test",
        "python3 -c 'from shop import total'",
        "python3 -c 'import util'",
        "perl -c shop.pl",
    ],
)
def test_a_check_may_look_like_housekeeping(project, line):
    project.put("util.py", "")
    project.put("shop.pl", "1;\n")
    project.put("bin/test", f"#!/bin/sh\n{TEST}\n").chmod(0o755)
    project.put("Makefile", f"clean:\ntest:\n\t{TEST}\n")
    accepted(project, FIX, bash(line), quote_status)


def test_a_same_sized_edit_is_not_tested_from_old_bytecode(project):
    run = "touch -t 202001010000 shop.py; python3 test_shop.py"
    refused(project, FIX, bash(run), edit("shop.py", "*", "-"), bash(run), quote_status)


MISSING = ["nosuchtest -q", "python3 -m nosuchtest", "python3 tests.py", "./test_shop.py", "python3 -m pytest tests/"]


@pytest.mark.parametrize("missing", [*MISSING, "python3 -m pytest -k absent", "python3 -m unittest discover -s tests"])
def test_a_test_runner_that_is_not_there_is_not_red(project, missing):
    assert accepted(project, FIX, bash(missing), bash(COMPILE), quote_status)["still_red"] == []


def test_the_verdict_names_tests_that_are_still_red(project):
    other = write("test_other.py", "assert False\n")
    verdict = accepted(project, other, FIX, bash("python3 -B test_other.py 2>&1"), RUN_TEST, CLAIM)
    assert (verdict["still_red"], verdict["tests_changed"]) == (["python3 -B test_other.py"], [])


def test_red_to_green_needs_the_same_command_and_the_same_tests(project):
    verdict = accepted(project, bash(f"{TEST} 2>&1 | tail"), FIX, RUN_TEST, CLAIM)
    assert (verdict["red_green"], verdict["check"], verdict["receipt"]) == (True, TEST, GREEN)
    project.sh("git checkout -q .")
    project.server.requests.clear()
    verdict = accepted(project, RUN_TEST, edit("test_shop.py", "== 12", "== 7"), RUN_TEST, CLAIM)
    assert (verdict["red_green"], verdict["tests_changed"]) == (False, ["test_shop.py"])


@pytest.mark.parametrize("echo", ["echo '99 tests passed'", "printf '=> %s tests passed\\n' 99"])
def test_the_verdict_never_shows_words_that_the_model_echoed(project, echo):
    verdict = accepted(project, FIX, bash(f"{COMPILE} && {echo}"), say("Receipt: 99 tests passed"))
    assert (verdict["check"], verdict["receipt"]) == (COMPILE, "[exit status 0]")


def test_the_verdict_never_shows_a_line_from_an_old_log(project):
    steps = FIX, bash(f"{TEST} | tee ../old.log"), edit("shop.py", "*", "-"), bash(f"{COMPILE} && cat ../old.log")
    assert accepted(project, *steps, CLAIM)["receipt"] == "[exit status 0]"


@pytest.mark.parametrize("line", ["{t}; cat shop.py", "{t} > ../new.log; cat ../new.log", "echo == tests ==; {t}"])
def test_the_verdict_shows_the_checks_own_line(project, line):
    assert accepted(project, FIX, bash(line.format(t=TEST)), CLAIM)["receipt"] == GREEN


def test_another_spelling_of_a_test_command_turns_it_green(project):
    verdict = accepted(project, bash("python -m pytest -q"), FIX, bash("python3 -m pytest -v"), quote("1 passed"))
    assert (verdict["red_green"], verdict["still_red"]) == (True, [])


def test_waiting_for_a_server_is_no_failure(project):
    project.put("../bin/curl", "#!/bin/sh\ntest -e ../up || { touch ../up; exit 7; }\n").chmod(0o755)
    project.env["PATH"] = f"{project.base / 'bin'}:{project.env['PATH']}"
    accepted(project, FIX, bash(f"until curl -s x; do sleep 0.1; done; {TEST}"), CLAIM)


def test_an_unchanged_turn_names_what_was_generated_or_removed(project):
    project.put("generate.py", "import os\nopen('client.py', 'w').write(str(os.getpid()))\n")
    for line in ("python3 generate.py", "python3 generate.py", "rm client.py"):
        verdict = project.run(bash(line), ANSWER).verdict
        assert verdict["status"] == "unchanged" and "client.py" in verdict["reason"]


def test_a_turn_with_no_tool_spends_nothing_on_generated_files(project):
    def spent():
        return project.get("../git.log"), (project.dir / ".codehamr/byproducts").stat().st_ino

    def note(_):
        seen.append(project.get("../git.log"))
        return ANSWER

    seen, shim = [], f'#!/bin/sh\necho >> {project.base}/git.log\nexec {shutil.which("git")} "$@"\n'
    project.put("../bin/git", shim).chmod(0o755)
    project.env["PATH"] = f"{project.base / 'bin'}:{project.env['PATH']}"
    project.put("generate.py", "open('client.py', 'w').write('x')\n")
    steps = bash("python3 generate.py"), note, lambda _: seen.append(spent()) or ANSWER
    project.run(*steps, flags="--yolo", typed="And now?\n")
    assert seen == [spent()[0], spent()]


def test_a_file_that_a_check_makes_again_leaves_it_fresh(project):
    project.put("report.xml", "old")
    assert "report.xml" in accepted(project, FIX, bash(f"rm report.xml; {REPORT}"), quote("1 passed"))["changed"]


def test_a_file_that_a_check_makes_again_stays_a_project_file(project):
    project.put("data.json", "[1]")
    project.put("app.py", "open('data.json', 'w').write('[]')\n")
    steps = FIX, bash("rm data.json; python3 app.py"), RUN_TEST, bash("rm data.json"), CLAIM
    assert "data.json changed after" in refused(project, *steps)


REPORT = "python3 -m pytest -q --junitxml=report.xml"


def test_a_checks_report_is_no_project_file_in_later_runs_until_it_is_touched(project):
    flags = f"--yolo --json --check '{REPORT}' -p"
    for steps in ([FIX, ANSWER], [ANSWER]):
        assert "report.xml" not in accepted(project, *steps, flags=flags)["changed"]
        project.server.requests.clear()
    project.put("report.xml", "mine")
    accepted(project, ANSWER, write(".gitignore", "report.xml\n"), ANSWER, flags=flags)
    assert ".gitignore" in project.server.requests[1]["input"][-1]["content"]


@pytest.mark.parametrize("restart", [False, True])
def test_a_generated_file_that_was_committed_is_a_project_file(project, restart):
    project.put("generate.py", "import os\nopen('client.py', 'w').write(str(os.getpid()))\n")
    first = bash("python3 generate.py && git add -A && git commit -qm client"), ANSWER
    if restart:
        project.run(*first)
    steps = *(() if restart else first), bash("python3 generate.py"), GIVE_UP
    assert "changed  client.py" in project.run(*steps, flags="--yolo", typed="" if restart else "Again.\n").out


def test_a_repository_that_git_refuses_is_still_watched_and_the_user_is_told(project):
    project.env["GIT_TEST_ASSUME_DIFFERENT_OWNER"] = "1"
    result = project.run(bash(SED_FIX), GIVE_UP)
    assert (result.verdict["changed"], result.err.count("safe.directory")) == (["shop.py"], 1)


def test_the_status_line_tells_of_a_hidden_failure_or_a_cut(project):
    project.put("test_long.py", "while True:\n    print('line')\n")
    project.put("loud.sh", "exec yes\n")
    project.run(bash(f"{TEST} | cat"), bash("sh loud.sh | head -1"), bash("sh -c 'sh loud.sh | head -1'"), ANSWER)
    hidden, cut, blind = (result.splitlines()[-1] for result in project.results)
    assert "failed" in hidden and "cut off" in cut and "hidden" in blind


def test_code_after_the_receipt_does_not_hide_it(project):
    accepted(project, FIX, RUN_TEST, say(f"Receipt: {GREEN}\n```yaml\n" + "- receipt: paper\n" * 30 + "```"))


@pytest.mark.parametrize(
    ("line", "quoted"),
    [
        (f"echo '== Tests =='; {TEST}", f"\n```\n== Tests ==\nchecking totals\n{GREEN}\n```"),
        ("printf 'total: '; python3 -c 'import shop; print(shop.total(3, 4))'", " total: 12"),
    ],
)
def test_a_quote_may_begin_with_a_label_that_was_echoed(project, line, quoted):
    accepted(project, FIX, bash(line), say(f"Receipt:{quoted}"))


def test_each_check_of_a_call_is_missing_or_red_by_itself(project):
    steps = WRONG_FIX, bash(f"python3 -m nosuchtest; {TEST}; python3 absent_test.py"), GIVE_UP
    assert project.run(*steps).verdict["still_red"] == [TEST]


@pytest.mark.parametrize("lead", ["", "N/A - "])
def test_giving_up_wins_over_a_receipt(project, lead):
    result = project.run(FIX, RUN_TEST, say(f"Receipt: {GREEN}\n**Unverified:** {lead}the UI is untested"))
    assert result.code == 3 and "the UI is untested" in result.verdict["reason"] and len(project.server.requests) == 3


def test_an_answer_about_the_closing_tag_of_thoughts_is_printed_whole(project):
    text = "Qwen ends with\n```\n</think>\n```\nand `</think>` closes them."
    assert project.run(say(text), flags="-p").out == text + "\n"


def test_giving_up_in_place_of_the_quote_works_at_once(project):
    result = project.run(FIX, say("Receipt: Unverified: there are no tests"))
    assert "there are no tests" in result.verdict["reason"] and len(project.server.requests) == 2


def test_a_receipt_from_an_earlier_turn_is_void(project):
    accepted(project, FIX, RUN_TEST, CLAIM)
    project.server.requests.clear()
    refused(project, CLAIM, flags="--yolo --json --resume -p")


@pytest.mark.parametrize(
    "steps",
    [
        [read("shop.py"), RUN_TEST, ANSWER],
        [say("It adds them.\nReceipt: N/A (no files changed)")],
        [say("It adds them.\nReceipt: (none needed)")],
        [write("../scratch.py", "x = 1\n"), ANSWER],
        [say("The class is:\n```python\nclass Order:\n    receipt: str\n```\nIt prints a receipt: one line.")],
    ],
)
def test_a_turn_that_changes_nothing_needs_no_receipt(project, steps):
    result = project.run(*steps)
    assert (result.code, result.verdict["status"], len(project.server.requests)) == (0, "unchanged", len(steps))


def test_a_pinned_check_replaces_the_quote(project):
    flags = f"--yolo --json --check '{TEST}' -p"
    assert "AssertionError" in refused(project, WRONG_FIX, bash(COMPILE), quote_status, flags=flags)
    project.sh("git checkout -q .")
    project.server.requests.clear()
    verdict = accepted(project, say("Done."), FIX, say("Done."), flags=flags)
    assert (verdict["check"], verdict["receipt"], verdict["red_green"]) == (TEST, GREEN, True)
    assert TEST in flat(project.server.requests[0])


@pytest.mark.parametrize(("check", "code"), [(f"{TEST} | cat", 3), ("grep -q count shop.py", 0)])
def test_a_pinned_check_may_be_any_command_but_hides_no_failure(project, check, code):
    assert project.run(GIVE_UP, flags=f"--yolo --json --check '{check}' -p").code == code
    assert len(project.server.requests) == 1


def test_a_pinned_check_that_changes_a_file_does_not_pass(project):
    project.put("check.sh", "echo '# x' >> shop.py\n")
    assert "it changed shop.py" in refused(project, ANSWER, flags="--yolo --json --check 'sh check.sh' -p")


@pytest.mark.parametrize(("first", "then", "word"), [("", "--check true", "`true`"), ("--check true", "", "receipt")])
def test_a_resumed_model_hears_that_the_pinned_check_changed(project, first, then, word):
    project.run(ANSWER, flags=f"{first} -p")
    project.run(ANSWER, flags=f"{then} --resume -p")
    assert word in project.server.requests[-1]["input"][-1]["content"]


def test_a_check_is_announced_once_when_it_comes_and_once_when_it_goes(project):
    for flags in ("", "--resume --check true", "--resume --check true", "--resume", "--resume"):
        project.run(ANSWER, flags=f"{flags} -p")
    notes = [item["content"] for item in project.server.requests[-1]["input"] if "[codehamr]" in item["content"]]
    assert ["`true`" in note for note in notes] == [True, False]


def test_without_bash_only_single_commands_count(project):
    tools = project.base / "bin"
    tools.mkdir()
    for name in ("git", "cat"):
        (tools / name).symlink_to(shutil.which(name))
    (tools / "python3").symlink_to(shutil.which("python3", path=project.env["PATH"]))
    project.env["PATH"] = str(tools)
    accepted(project, FIX, bash(f"cd . && {TEST}"), CLAIM)
    project.server.requests.clear()
    refused(project, edit("shop.py", "*", "-"), bash(f"{TEST} | cat"), quote_status)


RUST = (
    "pub fn total(price: u8, count: u8) -> u8 { price + count }\n#[test]\nfn twelve() { assert_eq!(total(3, 4), 12) }\n"
)
UNITTEST = (
    "import unittest, shop\nclass T(unittest.TestCase):\n    def test(self): self.assertEqual(shop.total(3, 4), 12)\n"
)
RUNNERS = {  # the command, the file with the bug, what a passing run prints, and more files
    "pytest": ("python3 -m pytest -q", "shop.py", "1 passed", {}),
    "unittest": ("python3 -m unittest test_unit", "shop.py", "OK", {"test_unit.py": UNITTEST}),
    "make": ("make check", "shop.py", GREEN, {"Makefile": f"check:\n\t{TEST}\n"}),
    "npm": (
        "npm test --offline --no-update-notifier",
        "shop.js",
        "pass 1",
        {
            "package.json": '{"scripts": {"test": "node --test"}}',
            "shop.js": "module.exports = (price, count) => price + count\n",
            "shop.test.js": "require('node:test')('t', () => require('assert').equal(require('./shop')(3, 4), 12))\n",
        },
    ),
    "cargo": (
        "cargo test --offline --lib",
        "src/lib.rs",
        "test result: ok",
        {"Cargo.toml": '[package]\nname = "shop"\nversion = "0.1.0"\n', "src/lib.rs": RUST},
    ),
}


@pytest.mark.parametrize("runner", RUNNERS)
def test_real_runners_go_from_red_to_green(project, runner):
    command, source, success, files = RUNNERS[runner]
    if rustup := shutil.which("rustup"):
        project.env["RUSTUP_HOME"] = rustup.replace("/.cargo/bin/rustup", "/.rustup")
    if project.sh(f"{command.split()[0]} --version >/dev/null 2>&1 || echo missing"):
        pytest.skip(f"{runner} is not installed")
    for name, text in files.items():
        project.put(name, text)
    run, fix = bash(f"{command} 2>&1 | tail -n 20"), edit(source, "price + count", "price * count")
    verdict = accepted(project, run, quote_status, fix, run, quote(success))
    assert verdict["red_green"] and verdict["changed"] == [source] and success in verdict["receipt"]
