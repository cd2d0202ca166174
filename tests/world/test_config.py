"""config.yaml, .env, AGENTS.md and the environment, also as people and their editors save them."""

import time

import pytest
import yaml

from project import ANSWER
from server import read

KEY = "sk-test-0123456789abcdef"
CONFIG, USERS = ".codehamr/config.yaml", "../settings/config.yaml"
PLAIN = "active: local\nmodels:\n    local:\n        llm: wanted\n        url: URL\n        max_tokens: 2000\n"


def put_config(project, text, name=CONFIG):
    url = project.server.url
    return project.put(name, text.replace("URL", url) if isinstance(text, str) else text)


def sent(project, flags="--yolo -p"):
    result = project.run(ANSWER, flags=flags)
    assert result.code == 0, result
    return project.server.requests[-1]


def test_the_first_launch_creates_one_private_ignored_profile(project, server):
    project.sh("rm -r .codehamr")
    project.env["CODEHAMR_URL"] = server.url
    assert sent(project, "-p")["model"] == "qwen3.8:27b"
    local = {"llm": "qwen3.8:27b", "url": "http://localhost:11434", "key": "", "context_size": 262144}
    assert yaml.safe_load(project.get(CONFIG)) == {"active": "local", "models": {"local": local}}
    assert [
        path for path in project.dir.glob(".codehamr/**/*") if path.stat().st_mode & 0o077 and path.name[0] != "."
    ] == []
    assert (project.dir / ".codehamr").stat().st_mode & 0o077 == 0
    assert project.sh("git status --porcelain") == ""
    assert not project.home.exists()


def test_a_users_config_is_enough_and_no_profile_is_added(project):
    project.sh("rm -r .codehamr")
    before = put_config(project, PLAIN.replace("local", "mine"), USERS).read_bytes()
    assert sent(project)["model"] == "wanted"
    assert project.get(USERS) == before
    assert not (project.dir / CONFIG).exists()


@pytest.mark.parametrize(("variable", "folder"), [("XDG_CONFIG_HOME", "xdg"), ("UNUSED", ".config")])
def test_the_users_folder_is_found_without_codehamr_home(project, variable, folder):
    project.sh("rm -r .codehamr")
    del project.env["CODEHAMR_HOME"]
    project.env |= {variable: str(project.base / folder), "CODEHAMR_URL": project.server.url}
    put_config(project, PLAIN, f"../{folder}/codehamr/config.yaml")
    assert sent(project)["model"] == "wanted"


def test_the_projects_profile_replaces_the_users_whole(project, server):
    put_config(project, f"{PLAIN}        key: {KEY}\n    second:\n        llm: other\n        url: URL\n", USERS)
    request = sent(project)
    assert (request["model"], request["max_output_tokens"]) == ("scripted", 16_384)
    assert not any("Authorization" in hit.headers for hit in server.hits)
    put_config(project, "active: second\n")
    assert sent(project)["model"] == "other"


@pytest.mark.parametrize(
    ("flags", "variables", "model", "most"),
    [
        ("--model second", {}, "other", 16_384),
        ("--model org/model:7b", {}, "org/model:7b", 2000),
        ("", {"CODEHAMR_MODEL": "second"}, "other", 16_384),
        ("--model local", {"CODEHAMR_MODEL": "second"}, "wanted", 2000),
        ("", {"CODEHAMR_MAX_TOKENS": "777", "CODEHAMR_MODEL": "", "CODEHAMR_URL": ""}, "wanted", 777),
    ],
)
def test_overrides_hold_for_the_run_and_are_not_saved(project, flags, variables, model, most):
    before = put_config(project, f"{PLAIN}    second:\n        llm: other\n        url: URL\n").read_bytes()
    project.env |= variables
    request = sent(project, f"-p {flags}")
    assert (request["model"], request["max_output_tokens"], project.get(CONFIG)) == (model, most, before)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("CODEHAMR_IDLE_TIMEOUT", "soon"),
        ("CODEHAMR_IDLE_TIMEOUT", "-5m"),
        ("CODEHAMR_MAX_TOKENS", "8k"),
        ("CODEHAMR_URL", "127.0.0.1:9"),
        ("CODEHAMR_URL", "http://127.0.0.1:99999"),
    ],
)
def test_a_bad_variable_is_named(project, name, value):
    project.env[name] = value
    result = project.run()
    assert result.code == 1
    assert name in result.verdict["reason"]


@pytest.mark.parametrize("size", [None, 0, -1])
def test_a_missing_or_non_positive_context_size_means_262144(project, size):
    project.configure(context_size=size)
    assert "262,144" in project.run(typed="word " * 400_000).verdict["reason"]


def test_extra_is_merged_into_each_request(project, server):
    extra = {"temperature": 0.2, "reasoning": {"effort": "none"}, "provider": {"order": ["a"]}, "models": ["b"]}
    project.configure(extra=extra | {"stream": False})
    project.run(read("."), ANSWER)
    assert [{key: request[key] for key in extra} for request in server.requests] == [extra, extra]
    assert server.requests[0]["stream"] is True


def test_the_log_is_off_by_default_and_replaced_at_each_start(project):
    project.run(ANSWER)
    assert not (project.dir / ".codehamr/log.txt").exists()
    project.configure(top="logging: true")
    project.run(ANSWER, prompt="the first prompt")
    project.run(read("shop.py"), ANSWER, prompt="the second prompt")
    log = project.get(".codehamr/log.txt").decode()
    assert [text in log for text in ("first prompt", "second prompt", "price + count", "It adds")] == [0, 1, 1, 1]


SAVED = {
    "bom and crlf": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "two spaces and no last newline": PLAIN.replace("    ", "  ").rstrip(),
    "quoted number": PLAIN.replace("2000", '"2000"'),
    "grouped digits": PLAIN.replace("2000", "2,000"),
    "comments": "# größe\n---\n" + PLAIN.replace("\n", "  # note\n\n"),
    "empty values": f"check:\nlogging:\n{PLAIN}        key:\n        extra:\n        context_size: ~\n",
    "other scripts": PLAIN.replace("local", "本地 größe"),
    "a number for a name": PLAIN.replace("local", "3.10"),
    "no active": PLAIN.replace("active: local\n", ""),
    "json": '{"models": {"local": {"llm": "wanted", "url": "URL", "max_tokens": 2000}}}',
    "anchors": "active: b\nmodels:\n a: &a {llm: x, url: 'URL', max_tokens: 2000}\n b:\n  <<: *a\n  llm: wanted\n",
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_a_config_works_as_people_save_it(project, text):
    put_config(project, text)
    request = sent(project)
    assert (request["model"], request["max_output_tokens"]) == ("wanted", 2000)


BROKEN = {
    "misspelt key": (PLAIN.replace("max_tokens", "maxtokens"), "line 6", "max_tokens"),
    "misspelt top key": (PLAIN.replace("models", "Model"), "line 2", "models"),
    "misplaced key": (f"{PLAIN}        temperature: 0.2\n", "line 7", "extra"),
    "tabs": (PLAIN.replace("    ", "\t"), "line 3", "indentation"),
    "open quote": (PLAIN.replace("wanted", '"wanted'), "line 4", "quot"),
    "size with a unit": (PLAIN.replace("2000", "2k"), "line 6", "number"),
    "given twice": (f"{PLAIN}        llm: other\n", "line 7", "twice"),
    "a list of profiles": ("models:\n  - llm: a\n", "line 2", "mapping"),
    "not a truth value": (f"logging: maybe\n{PLAIN}", "line 1", "true or false"),
    "unknown active": (PLAIN.replace("active: local", "active: lokal"), "lokal", "local"),
    "no url": (PLAIN.replace("URL", ""), "url", "missing"),
    "url without a scheme": (PLAIN.replace("URL", "127.0.0.1:9"), "url", "http://"),
    "typographic quotes": (f"{PLAIN}        key: “{KEY}”\n", "key", "character"),
    "empty": ("", "profile", "models"),
    "utf-16": (PLAIN.encode("utf-16"), "UTF-8"),
    "latin-1": (b"# gr\xf6\xdfe\n" + PLAIN.encode(), "UTF-8"),
    "python object": (f"{PLAIN}        extra: {{a: !!python/object/apply:os.mkdir [made]}}\n", "line 7"),
    "a value that json lacks": (f"{PLAIN}        extra: {{seed: 2027-01-01}}\n", "JSON"),
    "a wrong tag": (f"{PLAIN}        extra: {{seed: !!bool maybe}}\n", "JSON"),
}


@pytest.mark.parametrize("case", BROKEN.values(), ids=BROKEN)
def test_a_broken_config_is_named_with_its_cause_and_left_alone(project, server, case):
    text, *words = case
    before = put_config(project, text).read_bytes()
    result = project.run(flags="-p")
    assert (result.code, server.hits, project.get(CONFIG)) == (1, [], before)
    assert [word for word in ["config.yaml", *words] if word not in result.err] == [], result.err
    assert len(result.err.splitlines()) <= 2
    assert KEY not in result.err


DOTENVS = {
    "bom and crlf": f"\ufeffTHE_KEY={KEY}\r\nB=2\r\n",
    "export and spaces": f"  export THE_KEY = {KEY}  ",
    "quotes and a comment": f'THE_KEY="{KEY}" # mine\n',
    "comments": f"# THE_KEY=old\nTHE_KEY={KEY} # it's mine\nNOT_THE_KEY=x\n",
    "given twice": f"THE_KEY=old\nTHE_KEY='{KEY}'\n",
    "a value of several lines": f'THE_KEY={KEY}\nPEM="a\nTHE_KEY=inside\n"\n',
    "latin-1 comment": b"# gr\xf6\xdfe\n" + f"THE_KEY={KEY}\n".encode(),
}


@pytest.mark.parametrize("text", DOTENVS.values(), ids=DOTENVS)
def test_a_dotenv_works_as_people_save_it(project, server, text):
    project.configure(key="${THE_KEY}")
    project.put(".env", text)
    sent(project)
    assert server.hits[-1].headers["Authorization"] == f"Bearer {KEY}"


def test_the_environment_beats_the_dotenv(project, server):
    project.configure(key="${THE_KEY}")
    project.put(".env", "THE_KEY=stale\n")
    project.env["THE_KEY"] = f"{KEY}\n"
    sent(project)
    assert server.hits[-1].headers["Authorization"] == f"Bearer {KEY}"


@pytest.mark.parametrize(
    "dotenv", [b"", b"THE_KEY=\n", f"THE_KEY={KEY}".encode("utf-16")], ids=["no", "empty", "utf-16"]
)
def test_an_unset_variable_is_named(project, server, dotenv):
    project.configure(key="${THE_KEY}")
    project.put(".env", dotenv)
    result = project.run()
    assert (result.code, server.hits) == (1, [])
    assert "THE_KEY" in result.verdict["reason"]


def test_a_variable_of_another_profile_need_not_be_set(project):
    put_config(project, PLAIN + "    second:\n        llm: other\n        url: URL\n        key: ${UNSET}\n")
    assert sent(project, "-p")["model"] == "wanted"


def test_agents_files_join_the_instructions_from_general_to_particular(project, server):
    inner = project.dir / "größe 大小"
    project.put("../settings/AGENTS.md", "The user's rule.")
    project.put("../AGENTS.md", "A stranger's rule.")
    project.put("AGENTS.md", "\ufeffThe repository's rule.\r\nIts second line.\r\n")
    project.put(inner / "AGENTS.md", "The project's rule: 大小.")
    put_config(project, PLAIN, inner / CONFIG)
    days = {time.strftime("%Y-%m-%d", time.gmtime(time.time() + hours * 3600)) for hours in (-24, 0, 24)}
    project.run(ANSWER, cwd=inner)
    text = server.requests[0]["instructions"]
    places = [text.index(rule) for rule in ("user's rule", "repository's rule.\nIts", "project's rule: 大小")]
    assert places == sorted(places)
    assert str(inner) in text
    assert any(day in text for day in days)
    assert "stranger" not in text
    assert "\ufeff" not in text


def test_an_agents_file_is_read_once_and_may_be_a_link_inside_the_project(project):
    project.put("docs/rules.md", "The only rule.")
    (project.dir / "AGENTS.md").symlink_to("docs/rules.md")
    assert sent(project)["instructions"].count("The only rule.") == 1


@pytest.mark.parametrize("encoding", ["utf-16", "latin-1"])
def test_an_agents_file_in_another_encoding_is_named_and_the_turn_goes_on(project, encoding):
    project.put("AGENTS.md", "Größe".encode(encoding))
    result = project.run(ANSWER, flags="-p")
    assert result.code == 0
    assert "AGENTS.md" in result.err
    assert "UTF-8" in result.err
