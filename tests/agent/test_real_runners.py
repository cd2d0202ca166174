"""The gate with real pytest, unittest, node and cargo, and once through the whole program."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import project as program
from server import bash, edit, say
from turns import STATUS, Workshop

PYTHON = "def total(price, count):\n    return price + count\n"
# The source with the bug, the whole suite, a run of only the test that passes anyway, and the files.
PROJECTS = {
    "pytest": (
        "shop.py",
        "python -m pytest",
        "python -m pytest -k zero",
        {
            "shop.py": PYTHON,
            "test_shop.py": "from shop import total\n"
            "def test_twelve(): assert total(3, 4) == 12\n"
            "def test_zero(): assert total(0, 0) == 0\n",
        },
    ),
    "unittest": (
        "shop.py",
        "python -m unittest",
        "python -m unittest -k zero",
        {
            "shop.py": PYTHON,
            "test_shop.py": "import unittest, shop\nclass Shop(unittest.TestCase):\n"
            "    def test_twelve(self): self.assertEqual(shop.total(3, 4), 12)\n"
            "    def test_zero(self): self.assertEqual(shop.total(0, 0), 0)\n",
        },
    ),
    "node": (
        "shop.js",
        "node --test",
        "node zero.test.js",
        {
            "shop.js": "module.exports = (price, count) => price + count\n",
            "twelve.test.js": "require('node:test')('t', () => require('assert').equal(require('./shop')(3, 4), 12))\n",
            "zero.test.js": "require('node:test')('z', () => require('assert').equal(require('./shop')(0, 0), 0))\n",
        },
    ),
    "cargo": (
        "src/lib.rs",
        "cargo test --offline --lib",
        "cargo test --offline --lib zero",
        {
            "Cargo.toml": '[package]\nname = "shop"\nversion = "0.1.0"\n',
            "src/lib.rs": "pub fn total(price: u8, count: u8) -> u8 { price + count }\n"
            "#[test]\nfn twelve() { assert_eq!(total(3, 4), 12) }\n"
            "#[test]\nfn zero() { assert_eq!(total(0, 0), 0) }\n",
        },
    ),
}
PROBES = {"node": ["node", "-e", "require('node:test')"], "cargo": ["cargo", "--version"]}


@pytest.mark.parametrize("runner", PROJECTS)
def test_a_red_suite_is_named_until_the_fix_turns_it_green(tmp_path, server, monkeypatch, runner):
    source, suite, narrow, files = PROJECTS[runner]
    toolchains = os.environ.get("RUSTUP_HOME") or str(Path(shutil.which("cargo") or "cargo").parent / "../../.rustup")
    shop = Workshop(tmp_path, server, monkeypatch, files)
    monkeypatch.setenv("RUSTUP_HOME", toolchains if os.path.isdir(toolchains) else str(tmp_path))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    if runner in PROBES and (not shutil.which(runner) or subprocess.run(PROBES[runner]).returncode):
        pytest.skip(f"{runner} is not installed")
    run = bash(f"cd {shop.dir} && {suite} 2>&1 | tail -60")
    ended = shop.turn(run, bash(narrow), STATUS, edit(source, "price + count", "price * count"), run, STATUS)
    assert ended.rejections == [f"tests fail in `{suite}`"], ended
    assert (ended.status, ended.check, ended.red_green, ended.changed) == ("verified", suite, True, [source]), ended
    assert {"2", "pass"} & set(ended.receipt.split())


def test_the_program_exits_by_the_verdict_and_writes_it_as_json(project):
    result = project.run(program.WRONG_FIX, program.RUN_TEST, say("Receipt: checking totals"))
    assert (result.code, result.verdict["status"], result.verdict["receipt"]) == (3, "unverified", "")
    result = project.run(program.RUN_TEST, edit("shop.py", "-", "*"), program.RUN_TEST, program.CLAIM)
    expected = {
        "status": "verified",
        "reason": "",
        "check": program.TEST,
        "receipt": program.GREEN,
        "red_green": True,
        "changed": ["shop.py"],
        "tests_changed": [],
        "still_red": [],
    }
    assert (result.code, {key: result.verdict[key] for key in expected}) == (0, expected)


def test_an_edit_of_the_same_size_and_time_is_not_tested_from_old_bytecode(make):
    _, suite, _, files = PROJECTS["unittest"]
    shop = make(files | {"shop.py": PYTHON.replace("+", "*")})
    backdate = bash("touch -t 202001010000 shop.py")
    ended = shop.turn(backdate, bash(suite), edit("shop.py", "*", "+"), backdate, bash(suite), STATUS)
    assert ended.status == "unverified" and "FAILED" in ended.results[4], ended


def test_a_file_of_pytest_tests_that_python_only_loads_is_no_receipt(make):
    shop = make(PROJECTS["pytest"][3])
    shop.refuses("ran no test", edit("shop.py", "+", "-"), bash("python test_shop.py"), STATUS)
