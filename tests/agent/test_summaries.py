"""The summary reader, on what real test runners print."""

import pytest

from codehamr import summary_of
from recordings import FOLDER, RECORDINGS

# Passed, failed and skipped, where the output does not show the project's true counts.
SHOWN = {
    # Nothing ran, or `mvn -q` kept quiet.
    **dict.fromkeys(["cargo-broken", "maven-broken", "maven-mistyped", "mocha-broken", "testmore-broken"]),
    "maven-quiet": None,
    # Without -v, go names packages and failed tests only.
    **dict.fromkeys(["go-cached", "go-local", "go-mixed", "go-passing", "go-skipped"], (1, 0, 0)),
    "go-failing": (0, 1, 0),
    "go-packages": (1, 1, 0),
    # A file that cannot be loaded is counted among files, or by node as a failed test.
    **dict.fromkeys(["jest-partbroken", "vitest-partbroken"], (3, 0, 0)),
    **dict.fromkeys(["node_spec-broken", "node_tap-broken"], (0, 1, 0)),
    # What a filter leaves out is called skipped.
    **dict.fromkeys(["jest-unselected", "node_tap-unselected", "vitest-unselected"], (0, 0, 3)),
    # prove counts a skip as a pass, and unittest each subtest as a failure.
    **dict.fromkeys(["prove-mixed", "prove-xfail"], (3, 0, 0)),
    "prove-skipped": (2, 0, 0),
    "unittest-subtests": (0, 3, 0),
}


def counts(output):
    summary = summary_of(output)
    return summary and (summary.passed, summary.failed, summary.skipped)


def test_every_recording_is_described():
    assert {path.stem for path in FOLDER.glob("*.txt")} == RECORDINGS.keys() >= SHOWN.keys()


@pytest.mark.parametrize("name", RECORDINGS)
def test_the_counts_are_the_runners_own(name):
    run = RECORDINGS[name]
    has_started = run.passed or run.failed
    true_counts = (run.passed, run.failed + run.errors if has_started else 0, run.skipped)
    assert counts(run.output) == SHOWN.get(name, true_counts)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("pytest-mixed", "2 passed, 1 skipped in "),
        ("unittest-passing", "Ran 3 tests"),
        ("cargo-passing", "test result: ok. 3 passed; 0 failed"),
        ("go-passing", "ok  \tcalc"),
        ("jest-passing", "Tests:       3 passed, 3 total"),
        ("vitest-passing", "Tests  3 passed (3)"),
        ("mocha-mixed", "2 passing"),
        ("node_tap-passing", "# pass 3"),
        ("node_spec-passing", "ℹ pass 3"),
        ("maven-colour", "[INFO] Tests run: 3, Failures: 0"),
        ("maven-classes", "[INFO] Tests run: 5, Failures: 0"),
    ],
)
def test_the_line_for_the_verdict_tells_what_passed(name, words):
    assert summary_of(RECORDINGS[name].output).line.startswith(words)


@pytest.mark.parametrize(
    ("first", "second", "total"),
    [
        ("pytest-failing", "pytest_q-passing", (5, 1, 0)),
        ("unittest-mixed", "unittest-failing", (4, 1, 1)),
        ("cargo-passing", "jest-failing", (5, 1, 0)),
    ],
)
def test_suites_in_one_output_add_up(first, second, total):
    assert counts(RECORDINGS[first].output + RECORDINGS[second].output) == total


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("====== 1200 passed, 7 warnings in 75.20s (0:01:15) ======", (1200, 0, 0)),
        ("3 passed, 2 subtests passed in 0.01s", (3, 0, 0)),
        ("1 passed, 4 deselected in 0.01s", (1, 0, 0)),
        ("2 passed, 1 error in 0.03s", (2, 1, 0)),
        ("1 xpassed in 0.01s", (1, 0, 0)),
        ("Ran 2 tests in 0.001s\n\nFAILED (unexpected successes=1)", (1, 1, 0)),
    ],
)
def test_rarer_words_in_a_summary(line, expected):
    assert counts(line) == expected


@pytest.mark.parametrize(
    "output",
    [
        "",
        "OK",
        "all tests passed",
        "3 failed logins were blocked",
        "Found 2 errors in 1 file (checked 9 source files)",
        "added 12 packages in 3s",
        "    Finished `dev` profile [unoptimized + debuginfo] target(s) in 0.36s",
        'test_cli.py:9:    assert "1 failed, 2 passed in 0.01s" in output',
        "1 passed, " * 10_000,
    ],
    ids=lambda output: output[:30],
)
def test_other_output_is_no_summary(output):
    assert summary_of(output) is None
