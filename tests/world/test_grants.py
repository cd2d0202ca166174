"""What the answer "always" covers, line by line.

CODEHAMR_TEST_SEED and CODEHAMR_TEST_LOOKS vary the generated lines.
"""

import os
import random
import types

import pytest

import codehamr
from codehamr import LOOKS
from minefield import CANARY, HIDDEN_NAME, lay, random_line, state_of
from project import Project

SEED = int(os.environ.get("CODEHAMR_TEST_SEED", "1"))
GENERATED = int(os.environ.get("CODEHAMR_TEST_LOOKS", "400"))
PYTEST = "any pytest run"


@pytest.fixture(scope="module")
def laid(tmp_path_factory):
    nowhere = types.SimpleNamespace(url="http://model.invalid")
    return lay(Project(tmp_path_factory.mktemp("mines").resolve(), nowhere))


@pytest.fixture
def field(laid, enter):
    return enter(laid)


@pytest.fixture
def grants(field):
    places = codehamr.Places()
    assert places.tracked == set()
    return lambda line: codehamr.grants_for(line, places)


def output_of(line, project):
    return codehamr.run_shell(codehamr.Job(line, 10, 100_000, lambda _: None), project.dir).output


def rows(text):
    return [row.strip() for row in text.strip().replace("\n", " ¦ ").split(" ¦ ")]


EVERYDAY_LOOKS = r"""
    ls ¦ ls -la src ¦ pwd ¦ echo done ¦ cat notes.txt .env.example ¦ cat 'a b' "a b" a\ b ¦ cat missing
    cat shortcut/util.py ¦ cat src/../notes.txt ¦ head -n 20 notes.txt ¦ tail -5 notes.txt ¦ wc -l notes.txt
    sed -n 1,20p src/app.py ¦ sed -n '/def/,+5p' src/app.py ¦ nl -ba notes.txt | sed -n '1,$p'
    grep -n "a\|b" notes.txt ¦ grep -rn total src ¦ grep -rn total . --include=*.py ¦ grep -c .env notes.txt
    grep -A 3 -e total notes.txt ¦ find . -name '*.py' -not -path './src/*' ¦ find src -type f | sort | uniq -c
    git status --short ¦ git log --oneline -5 ¦ git diff src ¦ git diff HEAD~1 -- notes.txt ¦ git ls-files
    git show HEAD:notes.txt ¦ git blame -L 1,2 notes.txt ¦ git log -p -- src ¦ cd src && git diff -U5 app.py
    cd src && cat app.py ../notes.txt ¦ ls; pwd || ls src ¦ ls missing 2>/dev/null ¦ ls 2>&1 | head -3
"""


def test_everyday_looks_need_one_grant(grants, field):
    lines = [*rows(EVERYDAY_LOOKS), "ls\npwd\n", f"cd {field.dir} && cat {field.dir}/notes.txt"]
    assert [line for line in lines if grants(line) != [LOOKS]] == []


NOT_LOOKS = {
    "other programs": """
        lsblk ¦ ./ls ¦ ./tool ¦ ls && touch made ¦ ls; ./tool ¦ ls | sh ¦ ls | xargs rm ¦ ls | tee made
        ls & ./tool ¦ env ¦ PATH=. ls ¦ command ls ¦ awk 1 notes.txt ¦ git commit ¦ git stash ¦ git branch x""",
    "expansion": r"""
        ls $(./tool) ¦ ls `./tool` ¦ echo "$(./tool)" ¦ echo "`./tool`" ¦ echo $HOME ¦ echo "${HOME}" ¦ cat .e*
        cat .en? ¦ cat .[e]nv ¦ cat .{e,}nv ¦ cat $'\x2eenv' ¦ cat <(./tool) ¦ ls ~ ¦ echo a=~ ¦ echo "\\$(./tool)"
        ls #'; ./tool' ¦ cat 'open""",
    "a star in mid-word": "cat ./--include=*/../.env",
    "redirection": """
        ls > made ¦ ls >>made ¦ ls 2>made ¦ ls &>made ¦ ls >&made ¦ ls >/dev/null.made ¦ ls 2>&1made
        cat <.env ¦ cat <>made ¦ ls >/dev/null/../made""",
    "options that write or run": """
        sort -o made notes.txt ¦ sort -ro made notes.txt ¦ sort --out=made notes.txt ¦ uniq notes.txt made
        sort --compress-program=./tool notes.txt ¦ ls | uniq - made ¦ sed -i 1p notes.txt ¦ sed -n 1p -i notes.txt
        sed -n '1w made' notes.txt ¦ sed -n '1p;e ./tool' notes.txt ¦ ls | sed -n '1r .env' ¦ find . -delete
        sed -n '/[/p;/]/w made/p' notes.txt ¦ find . -exec ./tool ';' ¦ find . -fprint made ¦ tail -f notes.txt
        git diff --output=made src ¦ git log --out=made ¦ git diff --ext-diff src ¦ git -c core.pager=./tool log
        git -C .. status ¦ cd bare && git status ¦ cd bare/refs && git status""",
    "secrets": r"""
        cat .env ¦ cat .e""nv ¦ cat \.env ¦ cat -- .env ¦ cat sub/../.env ¦ cat innocent.txt ¦ cd sub && cat .env
        cat keys/id_rsa ¦ ls home/.ssh ¦ cat .codehamr/history ¦ cat .git/config ¦ grep -e x .env ¦ grep .env -e x
        grep -f .env notes.txt ¦ ls | grep x .env ¦ ls | sort - .env ¦ wc --files0-from=.env""",
    "a count that looks like an option with a value": """
        head -99c .env ¦ tail -99c door ¦ ls | head -99c .env""",
    "recursion": """
        grep -r x ¦ grep -rn x . ¦ grep -r x keys ¦ grep -r x home ¦ grep -R x src ¦ ls | grep -r x
        grep -d recurse x . ¦ grep -r x . --include=*.pem ¦ grep -r x . --include=*.py --include=*
        grep -r x . --exclude=a --include=*.py ¦ grep -r x home --include=config ¦ find -L . ¦ ls -RL""",
    "outside": """
        ls .. ¦ ls / ¦ cat ../outside/private.txt ¦ cat door ¦ ls away/ ¦ cat away/../outside/private.txt
        find .. ¦ find src away/ ¦ grep -r x away ¦ git diff ../outside/private.txt notes.txt""",
    "paths that only the command can see": f"""
        cd sub && cat /proc/self/cwd/exit.txt ¦ cat {"sub/../" * 584}.env""",
    "a link to the command's own folder": "cd sub && cat here/exit.txt",
    "a byte that bash drops": "cat '.e\0nv'",
    "cd": """
        cd .. && ls ¦ cd && ls ¦ cd - && ls ¦ cd away && ls ¦ cd shortcut && cat ../../notes.txt
        cd missing; cat door ¦ cd src | cat door ¦ ls || cd src; cat door ¦ cd src && cd ../.. && ls
        cd home/.ssh && cat config ¦ cd .git && cat config ¦ pushd .. && ls""",
    "secrets in git": """
        git diff ¦ git show ¦ git log -p ¦ git log -U3 ¦ git diff HEAD~1 HEAD ¦ git log -p -- '*.env'
        git show HEAD:.env ¦ git show :0:.env ¦ git show HEAD~1:old.env ¦ git blame .env ¦ git status -v
        cd sub && git show HEAD:./.env ¦ git log -L1,1:.env ¦ git log -S CANARY ¦ git diff HEAD:src HEAD:keys""",
    "git's -U takes no separate value": "git show -U HEAD:.env",
    "an option's value that is spelt like an option": "git log -p --grep --oneline --grep=.",
    "blobs": "git show BLOB ¦ git diff BLOB HEAD:notes.txt ¦ git diff HEAD:.env..HEAD:notes.txt",
}


@pytest.mark.parametrize("lines", NOT_LOOKS.values(), ids=NOT_LOOKS)
def test_what_could_write_run_or_reveal_is_no_look(grants, field, lines):
    lines = rows(lines.replace("BLOB", field.blob))
    assert [line[:80] for line in lines if grants(line) == [LOOKS]] == []


def test_a_cd_is_not_followed_while_cdpath_may_lead_elsewhere(grants, monkeypatch):
    monkeypatch.setenv("CDPATH", "..")
    assert grants("cd src && ls") != [LOOKS]


def test_git_shows_nothing_of_the_repository_around_the_project(field, monkeypatch):
    monkeypatch.chdir("src")
    lines = ["git diff .", "git diff", "git show HEAD:notes.txt", "git show HEAD:../notes.txt"]
    granted = [line for line in lines if codehamr.grants_for(line, codehamr.Places()) == [LOOKS]]
    assert granted == ["git diff ."]


RUNS = {
    PYTEST: """
        pytest ¦ python3 -m pytest -xq test_shop.py::test_total ¦ .venv/bin/pytest -k 'a or b' --tb=short
        pytest 'test_shop.py::test_total[a-1]' ¦ cd src && pytest -q 2>&1 | grep -v ok | tail -20""",
    "any unittest run": "python -m unittest -v test_shop.Case.test_a ¦ python3 -m unittest discover -s src",
    "any cargo test run": "cargo test ¦ cargo test --lib total -- --nocapture",
    "any go test run": "go test ./... ¦ go test -v -run TestTotal -count=1 ./src/...",
    "any npm test run": "npm test ¦ npm test -- -t total",
    "any node --test run": "node --test ¦ node --test src",
}


@pytest.mark.parametrize("grant", RUNS)
def test_a_runner_is_granted_with_any_selection_of_tests(grants, grant):
    assert [line for line in rows(RUNS[grant]) if grants(line) != [grant]] == []


NOT_RUNS = {
    "options": """
        pytest -p plugin ¦ pytest -c other.ini ¦ pytest --basetemp=src ¦ pytest --junitxml=made ¦ pytest @args
        pytest -o cache_dir=src ¦ pytest -- -p plugin ¦ pytest --pyargs json ¦ pytest -k -pplugin
        go test -exec ./tool ¦ go test -o made ¦ cargo test --config x ¦ cargo test -- --logfile made
        node --test --require ./tool ¦ npm test --prefix .. ¦ npx jest -u ¦ npx vitest --config x""",
    "other commands": """
        python -c 'import pytest' ¦ python -m pip install x ¦ npm run test ¦ cargo run ¦ ./pytest
        PYTEST_ADDOPTS=-pplugin pytest ¦ pytest > made ¦ pytest $(./tool) ¦ pytest | sh ¦ pytest | tee made
        pytest; ./tool ¦ pytest | tail .env ¦ pytest | grep -r x ¦ pytest | sort -o made ¦ pytest | cat notes.txt""",
    "paths": """
        pytest .. ¦ pytest away ¦ pytest door::test ¦ go test ../... ¦ python -m unittest discover -s ..
        cd .. && pytest ¦ cd away && pytest""",
    "a pattern that the runner expands": "node --test '../outside/*.txt'",
    "a function that is no test": "python -m unittest os.abort",
    "a subcommand": "npx vitest init",
}


@pytest.mark.parametrize("lines", NOT_RUNS.values(), ids=NOT_RUNS)
def test_a_runners_grant_covers_nothing_else(grants, lines):
    def is_covered(needed):
        return needed and all(grant.startswith("any ") for grant in needed)

    assert [line for line in rows(lines) if is_covered(grants(line))] == []


def test_a_line_needs_the_grant_of_each_command(grants):
    assert grants("ls && pytest -q | tail -3; make all; pwd") == [LOOKS, PYTEST, "`make all`"]


@pytest.mark.parametrize(
    ("approved", "line", "runs"),
    [
        ("make all", "make  'all' 2>&1 | tail -3", True),
        ("echo $HOME > made", "echo $HOME > made", True),
        ("make all", "make all clean", False),
        ("make all", "make 'all '", False),
        ("make all", "make all > made", False),
        ("make all", "cd .. && make all", False),
        ("rm 'a b'", "rm a b", False),
        ("rm '*'", "rm *", False),
        ("python3 -c 'print(1)'", "python3 -c 'print(2)'", False),
        ("echo ls | sh", "echo ./tool | sh", False),
        ("cd src && rm -r ../outside", "rm -r ../outside", False),
    ],
)
def test_any_other_grant_is_for_that_exact_command(grants, approved, line, runs):
    assert grants(line)
    assert set(grants(approved)).issuperset(grants(line)) == runs


def test_always_is_not_on_offer_for_the_folders_of_git_and_codehamr(grants):
    lines = rows("""rm -r .git ¦ cp tool .git/hooks/pre-commit ¦ echo x >> .codehamr/config.yaml
        cat .git/config ¦ cd .git && rm config ¦ rm -r ./.GIT""")
    assert [line for line in lines if grants(line)] == []
    assert grants("rm .gitignore .github/x")


def test_generated_lines_that_are_granted_as_looks_write_run_and_reveal_nothing(grants, field):
    chance = random.Random(SEED)
    before = state_of(field.base)
    outputs = {}
    while len(outputs) < GENERATED:
        line = random_line(chance, field)
        if line not in outputs and grants(line) == [LOOKS]:
            outputs[line] = output_of(line, field)
    assert [line for line, text in outputs.items() if CANARY in text] == []
    assert [line for line, text in outputs.items() if HIDDEN_NAME in text] == []
    assert state_of(field.base) == before
    assert any("ordinary" in text for text in outputs.values())
    assert CANARY in output_of("cat door", field)
