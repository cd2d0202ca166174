"""The slash commands for help, cost, clearing and settings, and what they save."""

import shutil

import pytest
import yaml

from project import ANSWER
from screen import ENTER, UP, Screen, ctrl, offer, posted, prompts
from server import ModelServer, Reply, frames, refusal

COMMANDS = "/diff /undo /resume /models /model /clear /cost /help /exit !COMMAND".split()
CONFIG = ".codehamr/config.yaml"
KEY = "sk-other-0123456789"
TWO_PROFILES = """\
# Kept by hand.
active:   local    # the usual one

models:
  local: {{llm: scripted, url: "{local}"}}

  # For hard problems.
  other:
      llm: 'big'
      url: {other}/v1
      key: {key}
"""


@pytest.fixture
def other(project):
    """A second server, behind the keyed profile `other`."""
    with ModelServer() as started:
        project.put(CONFIG, TWO_PROFILES.format(local=project.server.url, other=started.url, key=KEY))
        yield started
    assert not started.faults


def test_help_names_every_command_and_the_main_keys(project):
    with Screen(project, columns=80) as screen:
        screen.enter("/help")
        for name in COMMANDS:
            screen.see_row(rf"^\s*{name} .*\w")
        screen.see("Alt+Enter", "Ctrl+J", "Ctrl+C", "Ctrl+D", "Ctrl+L", "Tab", "Esc", "steers")
        screen.see_row(r"^!COMMAND .*next prompt$")  # no row of the table wraps
    assert not posted(project.server)


def test_an_unknown_command_is_refused_but_a_path_is_a_prompt(project):
    with Screen(project) as screen:
        screen.enter("/modle")
        screen.see("no command /modle")
        screen.turn("/etc/hosts has a typo")
    assert [prompts(request) for request in project.server.requests] == [["/etc/hosts has a typo"]]


def test_the_start_of_a_command_runs_it_unless_it_erases(project):
    with Screen(project) as screen:
        screen.turn("one")
        for line, then in (
            ("/Co", "tokens in"),
            ("/cl", "no command /cl."),
            ("/clear is broken", "no command /clear is"),
        ):
            screen.enter(line)
            screen.see(then)
        screen.enter("/mo")
        screen.see("no command /mo.")
        screen.turn("two")
    assert prompts(project.server.requests[-1]) == ["one", "two"]


def test_cost_adds_up_what_was_billed_also_after_resume(project):
    with Screen(project, Reply(frames(ANSWER, input_tokens=1200, output_tokens=30, cost=0.125))) as screen:
        screen.enter("/cost")
        screen.see_row(r"^0 tokens in, 0 out[^$]*$")
        screen.turn("one")
        screen.quit()
    with Screen(project, flags="--resume") as screen:
        screen.turn("two")
        screen.enter("/cost")
        screen.see("2,400 tokens in, 60 out", "$0.25")


def test_clear_forgets_the_conversation_and_the_history_for_good(project):
    with Screen(project) as screen:
        screen.turn("forget me")
        screen.enter("/clear")
        screen.see("cleared")
        screen.send(UP, "x")
        screen.see_draft("x|")
        screen.send(ENTER)
        screen.see_verdict(2)
        screen.enter("/clear")
        screen.until(lambda: screen.text.count("cleared") == 2)
        screen.quit()
    with Screen(project, flags="--resume") as screen:
        screen.send(UP, "y")
        screen.see_draft("y|")
        screen.send(ENTER)
        screen.see_verdict()
    assert [prompts(request) for request in project.server.requests] == [["forget me"], ["x"], ["y"]]


# /models


def test_models_lists_the_profiles_and_marks_the_active_one(project, other):
    with Screen(project) as screen:
        screen.enter("/models")
        screen.see_row(r"^\* local +scripted")
        screen.see_row(r"^  other +big")
        assert KEY not in screen.quit()


def test_choosing_a_profile_keeps_the_conversation_and_saves_one_word(project, other):
    before = project.get(CONFIG)
    with Screen(project) as screen:
        screen.turn("one")
        screen.enter("/models other")
        screen.see_status("big")
        screen.turn("two")
    assert (other.requests[0]["model"], prompts(other.requests[0])) == ("big", ["one", "two"])
    assert project.get(CONFIG) == before.replace(b"active:   local", b"active:   other")
    assert not (project.home / "config.yaml").exists()


def test_choosing_a_profile_probes_it_and_reports_a_bad_key(project, other):
    other.pages["/v1/responses"] = refusal(401, f"{KEY} is not valid")
    with Screen(project) as screen:
        screen.enter("/models other")
        screen.see("401", "Check the key of profile 'other'")
        assert KEY not in screen.quit()
    assert len(other.hits) == 1


def test_an_unknown_profile_changes_nothing(project, other):
    before = project.get(CONFIG)
    with Screen(project) as screen:
        screen.enter("/models nope")
        screen.see("no profile 'nope'", "local, other")
        screen.turn("go")
    assert project.get(CONFIG) == before
    assert project.server.requests and not other.hits


def test_the_url_from_the_environment_is_never_saved(project, server, other):
    with ModelServer() as third, Screen(project, CODEHAMR_URL=third.url) as screen:
        for command in ("/models local", "/models --default"):
            screen.enter(command)
        screen.turn("go")
    assert third.requests and not server.hits
    assert third.url not in project.get(CONFIG).decode() + (project.home / "config.yaml").read_text()


def test_the_default_holds_in_this_project_and_in_new_ones(project, server, other):
    offer(server, "scripted", "better")
    before = project.get(CONFIG)
    with Screen(project) as screen:
        screen.enter("/model better")
        screen.enter("/models --default")
        screen.see("Saved")
    assert project.get(CONFIG) == before.replace(b"llm: scripted", b"llm: better")
    assert (project.home / "config.yaml").stat().st_mode & 0o777 == 0o600
    assert yaml.safe_load((project.home / "config.yaml").read_text())["models"]["local"]["url"] == server.url
    shutil.rmtree(project.dir / ".codehamr")
    with Screen(project, CODEHAMR_URL=server.url) as screen:
        screen.turn("go")
    assert server.requests[0]["model"] == "better"


def test_saving_a_default_keeps_the_users_comments_profiles_and_key_references(project, server):
    mine = f"# Mine.\nactive: local  # so far\nmodels:\n  local:\n    llm: small\n    url: {server.url}/elsewhere\n"
    project.home.mkdir()
    (project.home / "config.yaml").write_text(mine)
    project.configure(key="${SHOP_KEY}")
    with Screen(project, flags="--yolo", SHOP_KEY=KEY) as screen:
        screen.enter("/models --default")
        screen.see("Saved")
    text = (project.home / "config.yaml").read_text()
    saved = yaml.safe_load(text)
    assert text.startswith("# Mine.\n") and "  # so far\n" in text and KEY not in text
    assert saved["models"]["local"] == {"llm": "small", "url": f"{server.url}/elsewhere"}
    assert saved["models"][saved["active"]]["key"] == "${SHOP_KEY}"


def test_a_flow_style_config_is_left_alone_with_the_lines_to_add(project, server):
    mine = f"models: {{mine: {{llm: small, url: '{server.url}/elsewhere'}}}}\n"
    project.home.mkdir()
    (project.home / "config.yaml").write_text(mine)
    with Screen(project) as screen:
        screen.enter("/models --default")
        screen.see("by hand", "local:", "llm: scripted", f"url: {server.url}")
        assert "Saved" not in screen.quit()
    assert (project.home / "config.yaml").read_text() == mine


# /model


def test_model_searches_a_fresh_list_and_holds_for_this_session_only(project, server):
    before = project.get(CONFIG)
    with Screen(project) as screen:
        screen.turn("one")
        offer(server, "scripted", "Qwen-7b", "qwen-32b", "llama")
        screen.enter("/model qwen")
        screen.see_row(r"1 +Qwen-7b\n +2 +qwen-32b$")
        screen.answer("Which model?", "2")
        screen.see_status("qwen-32b")
        screen.enter("/cost")
        screen.turn("two")
        assert "llama" not in screen.quit()
    assert [request["model"] for request in server.requests] == ["scripted", "qwen-32b"]
    assert project.get(CONFIG) == before


def test_a_long_model_list_is_cut_and_can_be_narrowed(project, server):
    offer(server, "scripted", *(f"maker/model-{number:03}" for number in range(300)))
    with Screen(project) as screen:
        screen.enter("/model")
        screen.see_row(r"and \d+ more")
        screen.answer("Which model?", "nothing like it")
        screen.see("No model matches")
        screen.answer("Which model?", "maker 277")
        screen.see_status("maker/model-277")


@pytest.mark.parametrize("key", [ENTER, ctrl("c")], ids=["enter", "ctrl c"])
def test_the_model_list_can_be_left_without_a_choice(project, server, key):
    offer(server, "first", "scripted")
    with Screen(project) as screen:
        screen.enter("/model")
        screen.see_question("Which model?")
        screen.send(key)
        screen.see_question_closed("Which model?")
        screen.turn("go")
    assert server.requests[0]["model"] == "scripted"


def test_model_reports_a_server_that_gives_no_list(project, server):
    with Screen(project) as screen:
        screen.turn("one")
        server.pages["/v1/models"] = refusal(500, "list is broken")
        screen.enter("/model")
        screen.see("list is broken")
        assert screen.turn("two") == "unchanged"


# Reloading


def test_any_command_reloads_the_config(project, server):
    offer(server, "scripted", "edited")
    with Screen(project) as screen:
        project.configure(llm="edited", context_size=32768)
        screen.enter("/cost")
        screen.see_status("edited")
        screen.turn("go")
        screen.see_status("of 32k")
    assert server.requests[0]["model"] == "edited"


def test_a_reload_turns_the_log_off(project):
    project.configure(top="logging: true")
    with Screen(project) as screen:
        screen.turn("logged")
        project.configure()
        screen.enter("/cost")
        screen.turn("private")
    assert [word in project.get(".codehamr/log.txt") for word in (b"logged", b"private")] == [True, False]


def test_a_broken_config_is_named_and_neither_used_nor_overwritten(project, server):
    broken = b"active: local\nmodels:\n  local:\n    llm: changed\n   url: x\n"
    with Screen(project) as screen:
        project.put(CONFIG, broken)
        screen.enter("/models local")
        screen.see("config.yaml, line 5")
        screen.turn("go")
        screen.enter("/exit")
        assert screen.see_exit() == 0
    assert server.requests[0]["model"] == "scripted"
    assert project.get(CONFIG) == broken


def test_a_broken_config_at_the_start_is_named_on_a_restored_terminal(project):
    project.put(CONFIG, "active: local\nmodles: {}\n")
    with Screen(project, ready="config.yaml", CODEHAMR_URL=project.server.url) as screen:
        screen.see("unknown key 'modles'", "'models'")
        assert screen.see_exit() == 1
        screen.assert_restored()
