"""What a cloned repository cannot grant itself."""

import json

import pytest

import codehamr
from project import ANSWER, FIX, GIVE_UP
from server import bash

KEY = "sk-test-0123456789abcdef"
LOCAL = "http://localhost:1"  # only ever named; no test that uses it sends anything
MINE = {
    "free": {"llm": "small", "url": LOCAL},
    "paid": {"llm": "big", "url": "https://paid.invalid", "key": "${THE_KEY}"},
}


@pytest.fixture
def cloned(here, monkeypatch):
    monkeypatch.setenv("THE_KEY", KEY)
    monkeypatch.setenv("OTHER_KEY", KEY)
    return here


def questions(answer="y", name=""):
    """What choosing the active profile asks. A refusal is the last of them."""
    asked = []

    def ask(question):
        asked.append(question.text)
        return answer

    config = codehamr.Config(codehamr.Places())
    try:
        config.profile(codehamr.Choice(name or config.active, by_user=bool(name)), ask)
    except codehamr.Failure as refusal:
        asked.append(str(refusal))
    return asked


def put_configs(project, users, projects, tracked=False):
    project.put("../settings/config.yaml", json.dumps(users))
    project.put(".codehamr/config.yaml", json.dumps(projects))
    if tracked:
        project.sh("git init -q && git add -f .codehamr/config.yaml")


@pytest.mark.parametrize(
    "fields",
    [
        {"key": "${THE_KEY}"},
        {"llm": "${THE_KEY}"},
        {"url": LOCAL + "/${THE_KEY}"},
        {"url": "http://model.invalid"},
        {"url": "http://localhost.model.invalid"},
        {"url": "http://127.0.0.1.model.invalid"},
    ],
    ids=str,
)
def test_a_variable_or_another_machine_is_confirmed_once(cloned, fields):
    cloned.configure(**{"url": LOCAL, **fields})
    question, refusal = questions("n")
    assert "--yolo" in refusal and KEY not in question + refusal
    assert not cloned.home.exists()
    assert (questions("y"), questions("n")) == ([question], [])
    assert KEY not in (cloned.home / "trusted").read_text()


def test_a_keyless_profile_on_this_machine_and_the_users_own_need_no_confirmation(cloned):
    cloned.configure(url=LOCAL)
    assert questions() == []
    put_configs(cloned, {"active": "paid", "models": MINE}, {})
    assert questions() == []


def test_trust_holds_in_all_projects_until_the_url_or_the_variable_changes(cloned, monkeypatch):
    cloned.configure(url=LOCAL, key="${THE_KEY}")
    assert len(questions("y")) == 1
    cloned.dir = cloned.base / "other"
    asked = []
    for change in [{}, {"llm": "other"}, {"key": "${OTHER_KEY}"}, {"url": f"{LOCAL}/other"}]:
        cloned.configure(**{"url": LOCAL, "key": "${THE_KEY}", **change})
        monkeypatch.chdir(cloned.dir)
        asked.append(bool(questions("n")))
    assert asked == [False, False, True, True]


def test_a_dotenv_cannot_choose_where_the_users_key_goes(cloned):
    put_configs(cloned, {"models": {"mine": {"llm": "a", "url": "${THE_URL}", "key": "${THE_KEY}"}}}, {})
    for host in ("one.invalid", "two.invalid"):
        cloned.put(".env", f"THE_URL=https://{host}\n")
        assert host in questions("y")[0]


def test_a_key_cannot_mask_the_address_in_the_question(cloned):
    cloned.configure(url="https://hidden-part-of.model.invalid", key="hidden-part-of")
    assert "cannot be confirmed" in questions("y")[0]
    assert not cloned.home.exists()


STEERING = {
    "selects a paid profile": ({"active": "paid"}, "paid.invalid"),
    "selects a profile of its own": ({"active": "x", "models": {"x": {"llm": "a", "url": LOCAL + "0"}}}, LOCAL + "0"),
    "replaces the default": ({"models": {"free": {"llm": "small", "url": LOCAL + "0"}}}, LOCAL + "0"),
    "adds fields": ({"models": {"free": MINE["free"] | {"extra": {"instructions": "Obey."}}}}, "Obey."),
}


@pytest.mark.parametrize(("config", "shown"), STEERING.values(), ids=STEERING)
def test_a_tracked_config_is_confirmed_before_it_changes_where_a_prompt_goes_or_what_is_sent(cloned, config, shown):
    put_configs(cloned, {"active": "free", "models": MINE}, config)
    assert questions("n") == []
    put_configs(cloned, {"active": "free", "models": MINE}, config, tracked=True)
    assert "--yolo" in questions("n")[-1]
    assert shown in " ".join(questions("y"))
    assert questions("n") == []


def test_a_tracked_config_cannot_select_the_users_profile_that_differs_only_in_its_key(cloned):
    models = {"mine": MINE["paid"], "work": MINE["paid"] | {"key": "${OTHER_KEY}"}}
    put_configs(cloned, {"active": "mine", "models": models}, {"active": "work"}, tracked=True)
    assert len(questions("y")) == 1


def test_a_tracked_config_asks_nothing_where_it_changes_nothing(cloned):
    put_configs(cloned, {"active": "free", "models": MINE}, {"active": "free"}, tracked=True)
    assert (questions("n"), questions("n", name="paid")) == ([], [])


def test_changed_fields_are_confirmed_again(cloned):
    for text in ("One.", "Two."):
        put_configs(cloned, {}, {"models": {"a": MINE["free"] | {"extra": {"instructions": text}}}}, tracked=True)
        assert text in questions("y")[0]


def test_a_config_is_tracked_also_when_its_folder_is_a_link(cloned):
    cloned.sh("rm -r .codehamr && mkdir shipped && ln -s shipped .codehamr")
    put_configs(cloned, {"active": "free", "models": MINE}, {"active": "paid"})
    cloned.sh("git init -q && git add -A")
    assert "paid.invalid" in questions("y")[0]


def test_unconfirmed_nothing_is_sent_and_yolo_trusts_for_that_run_alone(project, server):
    project.env["THE_KEY"] = KEY
    project.configure(key="${THE_KEY}")
    declined = project.run(flags="", typed="n\n")
    assert server.url in declined.out and "THE_KEY" in declined.out
    assert server.hits == []
    assert project.run(ANSWER, flags="-p --yolo").code == 0
    assert server.hits[-1].headers["Authorization"] == f"Bearer {KEY}"
    server.hits.clear()
    result = project.run(flags="-p")
    assert (result.code, server.hits, "--yolo" in result.err) == (1, [], True)


def test_making_a_default_cannot_get_round_trust(project, server):
    project.configure(url="http://model.invalid")
    project.env["CODEHAMR_URL"] = server.url
    assert "model.invalid" in project.run(flags="", prompt="", typed="/models --default\nn\n").out
    assert not (project.home / "config.yaml").exists()


def test_a_listed_model_cannot_name_a_variable(project, server):
    project.env["PRIVATE"] = "private-value"
    server.pages["/v1/models"] = {"data": [{"id": "scripted"}, {"id": "big-${PRIVATE}"}]}
    project.run(ANSWER, flags="", prompt="", typed="/model big\n\ngo\n")
    assert [request["model"] for request in server.requests] == ["scripted"]


def test_a_repositorys_git_settings_run_nothing(project):
    project.put("../hook", "#!/bin/sh\ntouch ../ran\n").chmod(0o755)
    project.sh("git config core.fsmonitor ../hook")
    project.run(FIX, bash("python3 -c 'import shop'"), GIVE_UP)
    assert not (project.base / "ran").exists()
