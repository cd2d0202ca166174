"""Which command of a line is its check, how it ended, and what the status line says of that."""

import os
import random
import shutil

import pytest

from codehamr import Ending, Job, Kind, Ran, Stop, check_in, run_shell, with_status_line
from recordings import RECORDINGS

PROJECT = "/home/dev/test-shop"
# The runner reports these as passes.
SKIPS_UNSEEN = {"go-skipped", "prove-skipped"}


def ran(output="", *statuses):
    return Ran(output, (statuses or [0])[-1], list(statuses or [0]), None, 0)


def check(line, output="", *statuses):
    return check_in(line, ran(output, *statuses), PROJECT)


def true_ending(name):
    run = RECORDINGS[name]
    if run.status:
        return Ending.FAILED
    return Ending.PASSED if run.passed or name in SKIPS_UNSEEN else Ending.EMPTY


def behind_tail(name, rows):
    run = RECORDINGS[name]
    output = "".join(run.output.splitlines(keepends=True)[-rows:])
    return check(f"cd {PROJECT} && {run.command} 2>&1 | tail -{rows}", output, run.status, 0)


@pytest.mark.parametrize("name", RECORDINGS)
def test_a_real_run_ends_the_same_bare_and_behind_tail(name):
    run = RECORDINGS[name]
    bare = check(run.command, run.output, run.status)
    assert (bare.ending, behind_tail(name, 40).ending) == (true_ending(name), true_ending(name))
    assert not bare.is_missing
    assert bare.is_test or name == "testmore-broken"


@pytest.mark.parametrize("ending", [Ending.PASSED, Ending.FAILED])
def test_a_short_tail_does_not_turn_a_pass_or_a_failure(ending):
    names = [name for name in RECORDINGS if true_ending(name) is ending]
    turned = [(name, n) for name in names for n in (3, 4, 5, 10, 20) if behind_tail(name, n).ending is not ending]
    assert turned == []


@pytest.mark.parametrize("options", ["--release", "-p calc", "--features fast"])
def test_cargos_empty_last_target_does_not_speak_for_the_suite(options):
    tail = "".join(RECORDINGS["cargo-passing"].output.splitlines(keepends=True)[-5:])
    assert check(f"cargo test {options} 2>&1 | tail -5", tail, 0, 0).ending is Ending.PASSED


@pytest.mark.parametrize("name", [name for name in RECORDINGS if RECORDINGS[name].failed])
def test_a_counted_failure_outweighs_a_wrapper_that_exits_with_0(name):
    assert check("./ci.sh", RECORDINGS[name].output).ending is Ending.FAILED


@pytest.mark.parametrize(
    "line",
    [
        "cat tests/test_shop.py | head -20",
        "grep -rn passed tests/",
        "sed -n 1,20p test_shop.py",
        "git diff && git log -3",
        "echo '3 passed in 0.01s'",
        "ls # pytest",
        "sed -i 's/a/b/' test_shop.py",
        "cat > test_shop.py <<'EOF'\npytest\nassert 1\nEOF",
        "python -m pip install pytest",
        "npm install --save-dev jest",
        "cargo fmt",
        "pytest --version",
        "pytest -h",
        "pytest --collect-only -q",
        "cargo test --no-run",
        "bash -c 'echo tests pass'",
    ],
)
def test_looking_printing_editing_and_installing_are_no_checks(line):
    assert check(line, "3 passed in 0.01s\n") is None


@pytest.mark.parametrize(
    "line",
    [
        "python -c 'import shop; print(shop.total(3, 4))'",
        "python -c \"print('the assert holds')\"",
        "python3 - <<'EOF'\nimport shop  # no assert needed\nprint('test passed')\nEOF",
        "python3 <<EOF\nprint(1)\nEOF",
        "python3 -u <<EOF\nprint(1)\nEOF",
        "uv run python -c 'print(1)'",
        "python manage.py shell -c 'print(1)'",
        "node -e 'console.assert(1 === 2)'",
        "node --input-type=module <<EOF\nconsole.log(1)\nEOF",
    ],
)
def test_an_inline_script_that_cannot_fail_is_no_check(line):
    assert check(line) is None


@pytest.mark.parametrize(
    "line",
    [
        "python -c 'import shop; assert shop.total(3, 4) == 12'",
        'python -c "\nprint(\\"a\\")\nassert total(3, 4) == 12\nprint(\\"b\\")"',
        "python3 - <<'EOF'\n# it's twelve\nassert total(3, 4) == 12\n# that's all\nEOF",
        "python -c 'import numpy; numpy.testing.assert_allclose(1, 1)'",
        "node -e \"const assert = require('assert'); assert.equal(1, 1)\"",
        "node -e \"require('assert').equal(1, 1)\"",
        "node -e \"require('node:assert/strict').equal(1, 1)\"",
    ],
)
def test_an_inline_script_that_asserts_is_a_check(line):
    assert check(line).command.kind is Kind.SCRIPT


@pytest.mark.parametrize(
    "line",
    [
        "PYTHONPATH=src timeout 60 python -m pytest -x",
        "source .venv/bin/activate && pytest",
        "uv run pytest",
        "./tests/runtests.py --settings=test_sqlite forms",
        "python manage.py test",
        "npm run test:unit",
        "npx -y vitest run",
        "make clean test",
        "make check",
        "./gradlew test",
        "bundle exec rspec",
        "vendor/bin/phpunit",
        "ctest",
        "pytest tests/python",
        "go test ./node",
        "jest --env node",
        "python manage.py test -p 'tests_*.py'",
    ],
)
def test_a_test_run_is_known_by_its_name(line):
    assert check(line).is_test


@pytest.mark.parametrize(
    "line",
    [
        "npx tsc -p tsconfig.test.json",
        "python -m py_compile test_shop.py",
        "ruff check tests",
        "cargo check",
        "cargo build --tests",
        "mvn -DskipTests package",
        "python checkout.py",
        "python latest.py",
        f"python {PROJECT}/shop.py",
    ],
)
def test_building_and_running_the_program_are_checks_but_no_test_runs(line):
    assert not check(line).is_test


@pytest.mark.parametrize(
    ("line", "output", "status", "is_missing"),
    [
        ("pytest", "bash: line 1: pytest: command not found\n", 127, True),
        (".venv/bin/pytest", "bash: line 1: .venv/bin/pytest: No such file or directory\n", 127, True),
        ("python -m pytest", "/usr/bin/python: No module named pytest\n", 1, True),
        ("npm test", "> jest\n\nsh: 1: jest: not found\n", 127, True),
        ("npm test", 'npm error Missing script: "test"\n', 1, True),
        ("python test_shop.py", "LookupError: user 3: not found\n", 1, False),
    ],
)
def test_a_missing_runner_is_told_from_a_failure(line, output, status, is_missing):
    assert check(line, output, status).is_missing == is_missing


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("pytest", f"cd {PROJECT} && python3 -m pytest -v --tb=short 2>&1 | tail -20", True),
        ("python test_shop.py", "timeout 60 python3.12 test_shop.py; echo $?", True),
        ("pytest", "pytest -k total", False),
        ("pytest", "pytest --deselect test_shop.py::test_total", False),
        ("pytest", "cd docs && pytest", False),
    ],
)
def test_a_command_stays_the_same_while_it_runs_the_same_tests(one, other, same):
    assert (check(one).keys == check(other).keys) == same


@pytest.mark.parametrize(
    ("line", "result", "said"),
    [
        ("pytest", ran("1 passed in 0.01s\n"), "[exit status 0]"),
        ("pytest", ran("1 failed in 0.01s\n", 1), "[exit status 1]"),
        ("pytest | tail -1", ran("", 1, 0), "`pytest` failed"),
        ("pytest -v | head -3", ran("collecting\n", 1, 0), "cut short by head"),
        ("pytest || true", ran("1 passed in 0.01s\n"), "unknown result"),
        ("pytest &", ran(), "unknown result"),
        ("pytest", ran("2 skipped in 0.01s\n"), "passed no test"),
    ],
)
def test_the_status_line_says_why_a_call_is_no_receipt(line, result, said):
    assert said in with_status_line(result, check_in(line, result, PROJECT)).split("\n")[-1]


@pytest.mark.parametrize("stop", Stop)
def test_a_check_that_was_stopped_has_not_passed(stop):
    stopped = ran("3 passed in 0.01s\n")._replace(stopped=stop)
    found = check_in("pytest | tail", stopped, PROJECT)
    assert found.ending is not Ending.PASSED
    assert stop.value in with_status_line(stopped, found)


# The rest runs real lines. The check prints no summary, so only its status can tell, and leaves that in a file.
CHECK = "#!/bin/sh\necho working\necho $1 >>statuses\nexit $1\n"
USUAL = [
    "{}",
    "cd . && {}",
    "cd . && {} 2>&1 | tail -5",
    "{} 2>&1 | head -50",
    "{} | grep absent",
    "{} | tee out.txt | tail -1",
    "{}; echo $?",
    '{}; echo "exit code: $?"',
    '{} 2>&1 | tail -5; echo "exit code: ${{PIPESTATUS[0]}}"',
    "{} && echo fine",
    "export A=1; B=2 {}",
    "set -euo pipefail; {} | cat",
    "cat >new.txt <<'EOF'\nit's | text; false\nEOF\n{}",
]
UNUSUAL = [
    *(f"{{}}{after}" for after in (" || true", "; true", "\necho 0", " | cat", " && true | true", "; exit 0")),
    *(f"{{}}{after}" for after in (" >/dev/null", " & wait", " && echo yes || echo no", "; true; echo $?")),
    *(f"{before}{{}}" for before in ("true || ", "false && ", "false; ", "true | ", "! ", "time ", "exit; ")),
    *(f"{before}{{}}" for before in ("true | true && ", "false | true || ", "echo 0; ", "set -e; ", "trap - EXIT; ")),
    "( {} )",
    "{{ {}\n}}",
    "if {}\nthen echo yes; fi",
    "if false; then {}\nfi",
    "for n in 1 2; do {}\ndone",
    "run() {{ {}\n}}; run",
    'echo "$( {} )"',
    "out=$( {} )",
    "bash -c '{}'",
    "eval '{}'",
]
PAST_FINDS = [
    "time ! {}",
    "if false; then {}; echo $?\nfi; echo $?",
    "run() { eval '{}' || true; }; run",
]
needs_bash = pytest.mark.skipif(not shutil.which("bash"), reason="only bash reports on a pipeline")


@pytest.fixture
def shell(tmp_path):
    """Runs a shape around a check that exits with this status. Tells also whether it really passed."""
    (tmp_path / "run-tests").write_text(CHECK)
    (tmp_path / "run-tests").chmod(0o755)

    def run(shape, status):
        line = shape.replace("{}", f"./run-tests {status}")
        (tmp_path / "statuses").write_text("")
        result = run_shell(Job(line, 60, 10_000, lambda _: None), tmp_path)
        return result, check_in(line, result, str(tmp_path)), set((tmp_path / "statuses").read_text().split()) == {"0"}

    return run


@needs_bash
@pytest.mark.parametrize("shape", USUAL)
def test_the_usual_shapes_are_judged_by_the_check(shell, shape):
    assert shell(shape.format("{}"), 0)[1].ending is Ending.PASSED
    assert shell(shape.format("{}"), 3)[1].ending is not Ending.PASSED


@pytest.mark.parametrize("shape", PAST_FINDS)
def test_shapes_that_a_longer_search_found_are_no_receipts(shell, shape):
    found = shell(shape, 1)[1]
    assert not found or found.ending is not Ending.PASSED


def test_in_any_shape_only_a_pass_is_a_receipt_and_a_doubt_is_said_at_once(shell):
    """CODEHAMR_TEST_LINES and CODEHAMR_TEST_SEED give a longer or another search."""
    dice = random.Random(int(os.environ.get("CODEHAMR_TEST_SEED", "1")))
    faults = []
    for _ in range(int(os.environ.get("CODEHAMR_TEST_LINES", "400"))):
        shape = "{}"
        for layer in dice.choices(USUAL[:-1] + UNUSUAL, k=dice.randint(1, 3)):
            shape = shape if "'" in layer and "'" in shape else layer.format(shape)  # quotes do not nest
        status = dice.choice([0, 1, 1])
        result, found, has_passed = shell(shape, status)
        said = with_status_line(result, found).split("\n")[-1]
        if found and found.ending is Ending.PASSED and not has_passed:
            faults.append(("a receipt", shape, status))
        if found and found.ending is not Ending.PASSED and said == "[exit status 0]":
            faults.append(("not said", shape, status))
        if found and found.ending is Ending.UNKNOWN and "unknown" not in said:
            faults.append(("not called unknown", shape, status))
    assert not faults, "\n".join(map(repr, faults))


def test_without_bash_a_plain_command_counts_and_a_pipeline_hides_no_failure(shell, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda _: None)
    assert shell("cd . && {}", 0)[1].ending is Ending.PASSED
    assert shell("{} | cat", 1)[1].ending is Ending.UNKNOWN
