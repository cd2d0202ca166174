"""config.yaml, .env and the environment, also as people and their editors save them."""

import pytest
import yaml

import codehamr
from project import ANSWER
from server import read

KEY = "sk-test-0123456789abcdef"
CONFIG, USERS = ".codehamr/config.yaml", "../settings/config.yaml"
PLAIN = "active: local\nmodels:\n    local:\n        llm: wanted\n        url: URL\n        max_tokens: 2000\n"


def put_config(project, text, name=CONFIG):
    url = project.server.url
    return project.put(name, text.replace("URL", url) if isinstance(text, str) else text)


def active_profile():
    config = codehamr.Config(codehamr.Places())
    return config.profile(codehamr.Choice(config.active), None)


def complaint():
    with pytest.raises(codehamr.Failure) as caught:
        active_profile()
    return str(caught.value)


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
    assert not (project.home / "config.yaml").exists()
    assert not (project.dir / ".codehamr/log.txt").exists()


@pytest.mark.parametrize(
    ("flags", "variables", "model", "most"),
    [
        ("--model org/model:7b", {}, "org/model:7b", 2000),
        ("", {"CODEHAMR_MODEL": "second", "CODEHAMR_MAX_TOKENS": "777"}, "other", 777),
        ("--model local", {"CODEHAMR_MODEL": "second", "CODEHAMR_URL": ""}, "wanted", 2000),
    ],
)
def test_overrides_hold_for_the_run_and_are_not_saved(project, flags, variables, model, most):
    before = put_config(project, f"{PLAIN}    second:\n        llm: other\n        url: URL\n").read_bytes()
    project.env |= variables
    request = sent(project, f"-p {flags}")
    assert (request["model"], request["max_output_tokens"], project.get(CONFIG)) == (model, most, before)


def test_a_users_config_is_enough_and_no_profile_is_added(here):
    here.sh("rm -r .codehamr")
    before = put_config(here, PLAIN.replace("local", "mine"), USERS).read_bytes()
    assert (active_profile().name, here.get(USERS)) == ("mine", before)
    assert not (here.dir / CONFIG).exists()


@pytest.mark.parametrize(("variable", "folder"), [("XDG_CONFIG_HOME", "xdg"), ("UNUSED", ".config")])
def test_the_users_folder_is_found_without_codehamr_home(here, monkeypatch, variable, folder):
    monkeypatch.delenv("CODEHAMR_HOME")
    monkeypatch.setenv(variable, str(here.base / folder))
    assert codehamr.Places().user_folder == here.base / folder / "codehamr"


def test_the_projects_profile_replaces_the_users_whole(here):
    put_config(here, f"{PLAIN}        key: {KEY}\n    second:\n        llm: other\n        url: URL\n", USERS)
    profile = active_profile()
    assert (profile.model, profile.max_tokens, profile.key) == ("scripted", 0, "")
    put_config(here, "active: second\n")
    assert active_profile().model == "other"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("CODEHAMR_IDLE_TIMEOUT", "-5m"),
        ("CODEHAMR_MAX_TOKENS", "8k"),
        ("CODEHAMR_URL", "http://model.invalid:99999"),
    ],
)
def test_a_bad_variable_is_named(project, server, name, value):
    project.env[name] = value
    result = project.run()
    assert (result.code, server.requests) == (1, [])
    assert name in result.verdict["reason"]


def test_a_duration_is_seconds_or_in_gos_notation():
    seconds = {"90": 90, "0.5": 0.5, "90m": 5400, "1h30m": 5400, "1500ms": 1.5, "soon": 0, "5 m": 0}
    assert {text: codehamr.parse_duration(text) for text in seconds} == seconds


@pytest.mark.parametrize("size", [None, 0, -1])
def test_a_missing_or_non_positive_context_size_means_262144(here, size):
    here.configure(context_size=size)
    assert active_profile().window == 262_144


def test_extra_is_merged_into_each_request(project, server):
    extra = {"temperature": 0.2, "reasoning": {"effort": "none"}, "provider": {"order": ["a"]}, "models": ["b"]}
    project.configure(extra=extra | {"stream": False})
    project.run(read("."), ANSWER)
    assert [{key: request[key] for key in extra} for request in server.requests] == [extra, extra]
    assert server.requests[0]["stream"] is True


def test_the_log_is_replaced_at_each_start(project):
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
    "a number for a name": PLAIN.replace("local", "4.1"),
    "no active": PLAIN.replace("active: local\n", ""),
    "json": '{"models": {"local": {"llm": "wanted", "url": "URL", "max_tokens": 2000}}}',
    "anchors": "active: b\nmodels:\n a: &a {llm: x, url: 'URL', max_tokens: 2000}\n b:\n  <<: *a\n  llm: wanted\n",
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_a_config_works_as_people_save_it(here, text):
    put_config(here, text)
    assert (active_profile().model, active_profile().max_tokens) == ("wanted", 2000)


BROKEN = {
    "misspelt key": (PLAIN.replace("max_tokens", "maxtokens"), "maxtokens", "max_tokens"),
    "misspelt top key": (PLAIN.replace("models", "Model"), "Model", "models"),
    "misplaced key": (f"{PLAIN}        temperature: 0.2\n", "temperature", "extra"),
    "tabs": (PLAIN.replace("    ", "\t"), "line 3", "indentation"),
    "open quote": (PLAIN.replace("wanted", '"wanted'), "line 4", "quot"),
    "size with a unit": (PLAIN.replace("2000", "2k"), "models.local.max_tokens", "number"),
    "a number that would lose a digit": (PLAIN.replace("wanted", "3.10"), "local.llm", "quotes"),
    "a list of profiles": ("models:\n  - llm: a\n", "models", "mapping"),
    "not a truth value": (f"logging: maybe\n{PLAIN}", "logging", "true or false"),
    "unknown active": (PLAIN.replace("active: local", "active: lokal"), "lokal", "local"),
    "no url": (PLAIN.replace("URL", ""), "url", "missing"),
    "url without a scheme": (PLAIN.replace("URL", "127.0.0.1:9"), "url", "http://"),
    "typographic quotes": (f"{PLAIN}        key: “{KEY}”\n", "key", "character"),
    "a key that would turn approvals off": (f"yolo: true\n{PLAIN}", "unknown", "yolo"),
    "empty": ("", "profile", "models"),
    "utf-16": (PLAIN.encode("utf-16"), "UTF-8"),
    "latin-1": (b"# gr\xf6\xdfe\n" + PLAIN.encode(), "UTF-8"),
    "python object": (f"{PLAIN}        extra: {{a: !!python/object/apply:os.mkdir [made]}}\n", "line 7"),
    "a value that json lacks": (f"{PLAIN}        extra: {{seed: 2027-01-01}}\n", "JSON"),
    "a wrong tag": (f"{PLAIN}        extra: {{seed: !!bool maybe}}\n", "maybe"),
}


@pytest.mark.parametrize("case", BROKEN.values(), ids=BROKEN)
def test_a_broken_config_is_named_with_its_cause_and_left_alone(here, case):
    text, *words = case
    before = put_config(here, text).read_bytes()
    said = complaint().replace(str(here.dir), "")
    assert [word for word in ["config.yaml", *words] if word not in said] == [], said
    assert (KEY in said, "\n" in said, here.get(CONFIG)) == (False, False, before)
    assert not (here.dir / "made").exists()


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
def test_a_dotenv_works_as_people_save_it(here, text):
    here.configure(key="${THE_KEY}")
    here.put(".env", text)
    assert active_profile().key == KEY


def test_the_environment_beats_the_dotenv(here, monkeypatch):
    here.configure(key="${THE_KEY}")
    here.put(".env", "THE_KEY=stale\n")
    monkeypatch.setenv("THE_KEY", f"{KEY}\n")
    assert active_profile().key == KEY


@pytest.mark.parametrize(
    "dotenv", [b"", b"THE_KEY=\n", f"THE_KEY={KEY}".encode("utf-16")], ids=["no", "empty", "utf-16"]
)
def test_an_unset_variable_is_named(here, dotenv):
    here.configure(key="${THE_KEY}")
    here.put(".env", dotenv)
    assert "THE_KEY" in complaint()


def test_a_variable_of_another_profile_need_not_be_set(here):
    put_config(here, PLAIN + "    second:\n        llm: other\n        url: URL\n        key: ${UNSET}\n")
    assert active_profile().model == "wanted"


def saved(here, text, keys, value):
    path = here.put(CONFIG, text)
    codehamr.Config(codehamr.Places()).save(path, keys, value)
    return path.read_bytes().decode()


LAYOUT = """\
# größe
active: local  # the default

models:
  local:
    llm: 'wanted'
    key: ${THE_KEY}  # from .env
"""


@pytest.mark.parametrize("text", [LAYOUT, "\ufeff" + LAYOUT.replace("\n", "\r\n")], ids=["lf", "bom and crlf"])
def test_saving_replaces_one_value_or_adds_one_profile_and_all_else_stays(here, text):
    assert saved(here, text, ["active"], "other") == text.replace("active: local", "active: other")
    added = saved(here, text, ["models", "new: #1"], {"llm": "yes", "key": "${OTHER}"})
    assert yaml.safe_load(added)["models"]["new: #1"] == {"llm": "yes", "key": "${OTHER}"}
    old_rows = text.splitlines(keepends=True)
    assert [row for row in added.splitlines(keepends=True) if row in old_rows] == old_rows


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("models: {a: {llm: x}}\n", ["models", "b", "llm"]),
        ("models:\n  a: &a\n    llm: x\n  b: *a\n", ["models", "b", "llm"]),
    ],
    ids=["flow style", "an alias"],
)
def test_in_an_unusual_layout_saving_says_what_to_add_and_changes_nothing(here, text, keys):
    with pytest.raises(codehamr.Failure, match=r"(?s)config\.yaml.*llm: wanted"):
        saved(here, text, keys, "wanted")
    assert here.get(CONFIG).decode() == text
