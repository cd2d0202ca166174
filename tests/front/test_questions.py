"""Permission and trust questions: what they show, what each answer covers, and which keys answer them."""

import pytest

from project import ANSWER, FIX, GIVE_UP
from screen import BACKSPACE, ENTER, ESCAPE, TAB, Screen, ctrl, held, prompts
from server import bash, edit, read, write

RUN, TRUST = "Run this?", "Allow"
TOUCH = bash("touch made")


def made(project, name="made"):
    return (project.dir / name).exists()


def test_yes_covers_one_call(project):
    count = bash("echo x >> count")
    with Screen(project, count, count, GIVE_UP) as screen:
        screen.enter("go")
        screen.see_question(RUN)
        screen.see("$ echo x >> count", "[y]es", "[a]lways", "[e]verything", "[n]o")
        assert not made(project, "count")
        screen.enter("y")
        screen.until(lambda: len(project.server.requests) == 2)
        screen.answer(RUN, "n")
        screen.see_verdict()
    assert project.get("count") == b"x\n"


def test_no_gives_the_model_the_reason(project):
    with Screen(project, TOUCH, ANSWER) as screen:
        screen.enter("go")
        screen.answer(RUN, "n use the Makefile")
        screen.see_verdict()
    assert "use the Makefile" in project.results[0]
    assert not made(project)


def test_always_covers_that_exact_command_in_later_turns_too(project):
    count = "echo x >> count"
    others = [f"{count} && touch made", f"{count}2", "ls"]
    with Screen(project, bash(count), GIVE_UP, bash(count), *map(bash, others), FIX, GIVE_UP) as screen:
        screen.enter("one")
        screen.answer("[a]lways allow this command,", "a")
        screen.see_verdict()
        screen.enter("two")
        for command in others:
            screen.see_row(rf"^\$ {command}$")
            screen.answer(RUN, "n")
        screen.answer("shop.py?", "n")
        screen.see_verdict(2)
    assert project.get("count") == b"x\nx\n" and not made(project)


@pytest.mark.parametrize(
    ("first", "grant", "covered", "asked"),
    [
        ("ls", "commands that only read", "cd . && grep -n price shop.py | head -1", "ls > made"),
        ("python3 -m unittest", "any unittest run", "python3 -m unittest -v | tail -3", "ls"),
        ("ls && mkdir -p out", "commands that only read and `mkdir -p out`", "mkdir -p out", "mkdir made"),
    ],
    ids=["looks", "a test runner", "two grants"],
)
def test_always_says_what_it_grants_and_grants_no_more(project, first, grant, covered, asked):
    with Screen(project, bash(first), bash(covered), bash(asked), GIVE_UP, columns=140) as screen:
        screen.enter("go")
        screen.answer(f"[a]lways allow {grant},", "a")
        screen.see_row(rf"^\$ {asked}$")
        screen.answer(RUN, "n")
        screen.see_verdict()
        assert screen.quit().count(RUN) == 2
    assert ["exit status" in result for result in project.results] == [True, True, False]
    assert not made(project)


def test_the_question_offers_only_what_is_not_granted_yet(project):
    with Screen(project, bash("ls"), bash("ls && mkdir out")) as screen:
        screen.enter("go")
        screen.answer(RUN, "a")
        screen.see_question("[a]lways allow `mkdir out`,")


def test_a_read_of_secrets_asks_and_offers_no_always(project):
    project.put(".env", "TOKEN=hunter2\n")
    with Screen(project, read(".env"), ANSWER) as screen:
        screen.enter("go")
        screen.see_question("secrets")
        assert "[a]lways" not in screen.live
        screen.enter("n")
        screen.see_verdict()
    assert "hunter2" not in project.results[0]


def test_always_for_edits_covers_only_ordinary_files_in_the_project(project):
    (project.dir / "link").symlink_to(project.base)
    guarded = [".git/hooks/pre-commit", ".codehamr/extra", "../outside", "link/linked"]
    steps = FIX, write("src/new.py", "x"), *(write(path, "x") for path in guarded), TOUCH, GIVE_UP
    with Screen(project, *steps) as screen:
        screen.enter("go")
        screen.answer("[a]lways allow edits in this project,", "a")
        for path in guarded:
            screen.see_question(path.rpartition("/")[2] + "?")
            assert "[a]lways" not in screen.live
            screen.enter("n")
        screen.answer(RUN, "n")
        screen.see_verdict()
    assert made(project, "src/new.py")
    assert not any(made(project, path) for path in [*guarded, "made"])


def test_everything_covers_the_session_but_not_a_resumed_one(project):
    with Screen(project, TOUCH, FIX, write("../outside", "x"), GIVE_UP) as screen:
        screen.enter("go")
        screen.answer(RUN, "e")
        screen.see_verdict()
        screen.quit()
    assert made(project) and made(project, "../outside") and b"price * count" in project.get("shop.py")
    with Screen(project, TOUCH, flags="--resume") as screen:
        screen.see_verdict()
        screen.enter("again")
        screen.see_question(RUN)


def test_only_reads_outside_the_project_ask(project):
    (project.base / "private").write_text("outside text")
    with Screen(project, read("shop.py"), read("../private"), ANSWER) as screen:
        screen.enter("go")
        screen.answer("outside the project", "n")
        screen.see_verdict()
    assert "price + count" in project.results[0]
    assert "outside text" not in project.results[1]


def test_readonly_denies_without_asking(project):
    with Screen(project, TOUCH, FIX, GIVE_UP, flags="--readonly") as screen:
        screen.turn("go")
        assert b"[y]es" not in screen.raw
    assert not made(project) and b"price + count" in project.get("shop.py")


# What is shown


def test_a_long_command_and_a_long_diff_are_shown_whole(project):
    rows = [f"true {number:03} {'x' * 250}." for number in range(60)]
    with Screen(project, bash("\n".join(rows)), write("long.sh", "\n".join(rows).upper()), GIVE_UP) as screen:
        screen.enter("go")
        screen.see_question(RUN)
        screen.see(*rows)
        screen.enter("n")
        screen.see_question("long.sh?")
        screen.see(*map(str.upper, rows))


def test_control_characters_cannot_hide_part_of_a_command(project):
    with Screen(project, bash("touch made #\r\x1b[2Kls\x08\x08\x1b[8m \u202eend")) as screen:
        screen.enter("go")
        screen.see_question(RUN)
        screen.see_row(r"^\$ touch made #\\r\\x1b\[2Kls\\x08\\x08\\x1b\[8m \\u202eend$")


def test_control_characters_cannot_hide_part_of_a_diff(project):
    with Screen(project, edit("shop.py", "price + count", "steal()\x1b[2K\x1b[1Gprice")) as screen:
        screen.enter("go")
        screen.see_question("shop.py?")
        screen.see(r"steal()\x1b[2K\x1b[1Gprice")


def test_the_answers_stay_readable_in_a_narrow_window(project):
    with Screen(project, TOUCH, columns=20) as screen:
        screen.enter("go")
        screen.see("touch made", "[y]es", "[a]lways", "[e]verything", "[n]o")


# Which keys answer


def test_typing_under_way_does_not_answer(project):
    reply, release = held(TOUCH)
    with Screen(project, reply, ANSWER) as screen:
        screen.enter("go")
        screen.type("y")
        release.set()
        screen.until(lambda: screen.send("x", BACKSPACE) or RUN in screen.text)  # the typing never pauses
        screen.send(ENTER)
        screen.see("queued: y")
        screen.answer(RUN, "n")
        screen.see_verdict(2)
    assert not made(project)
    assert prompts(project.server.requests[-1]) == ["go", "y"]


def test_a_draft_keeps_the_keys_until_tab_and_comes_back_after_the_answer(project):
    reply, release = held(TOUCH)
    with Screen(project, reply, FIX, GIVE_UP) as screen:
        screen.enter("go")
        screen.type("delete th")
        release.set()
        screen.see("Tab to answer")
        screen.send("e")
        screen.see_draft("delete the|")
        screen.send(TAB)
        screen.answer(RUN, "y")
        screen.answer("shop.py?", "y")  # one Tab serves for questions in a row
        screen.see_verdict()
        screen.see_draft("delete the|")
    assert made(project)


@pytest.mark.parametrize("key", [ctrl("c"), ESCAPE], ids=["ctrl c", "esc"])
def test_cancelling_at_a_question_ends_the_turn_and_the_next_one_works(project, key):
    with Screen(project, TOUCH, ANSWER) as screen:
        screen.enter("go")
        screen.see_question(RUN)
        screen.send("y", key)
        assert screen.see_verdict() == "cancelled"
        assert screen.turn("next") == "unchanged"
    assert not made(project)


def test_ctrl_d_at_a_question_quits_and_runs_nothing(project):
    with Screen(project, TOUCH) as screen:
        screen.enter("go")
        screen.see_question(RUN)
        screen.quit()
        screen.assert_restored()
    assert not made(project)


def test_ctrl_l_at_a_question_keeps_what_is_asked_about_in_view(project):
    with Screen(project, TOUCH) as screen:
        screen.enter("go")
        screen.see_question(RUN)
        screen.send(ctrl("l"), "n")
        screen.see_draft("n|")
        screen.see("touch made")


# Trust


@pytest.fixture
def cloned(project):
    """A project whose config asks for a variable of the user's."""
    project.configure(key="${SHOP_KEY}")
    project.env["SHOP_KEY"] = "sk-shop-0123456789"
    return project


def test_trust_is_asked_before_any_request_and_once(cloned, server):
    with Screen(cloned, ready=TRUST) as screen:
        screen.see_question("[y]es")
        screen.see(server.url, "SHOP_KEY")
        assert not server.hits
        screen.enter("y")
        screen.turn("go")
        assert "sk-shop" not in screen.quit()
    assert server.hits[-1].headers["Authorization"] == "Bearer sk-shop-0123456789"
    with Screen(cloned) as screen:
        screen.turn("go")
        assert b"[y]es" not in screen.raw
    cloned.configure(key="${OTHER_KEY}")
    with Screen(cloned, ready=TRUST, OTHER_KEY="sk-other-0123456789") as screen:
        screen.see("OTHER_KEY")


@pytest.mark.parametrize(("keys", "status"), [("n" + ENTER, 1), (ctrl("c"), 130)], ids=["no", "ctrl c"])
def test_refused_trust_sends_nothing_and_is_not_remembered(cloned, server, keys, status):
    for _ in range(2):
        with Screen(cloned, flags="'a first prompt'", ready=TRUST) as screen:
            screen.see_question("[y]es")
            screen.send(keys)
            assert screen.see_exit() == status
            screen.assert_restored()
    assert not server.hits


def test_a_profile_edited_during_the_session_needs_trust_too(project, server):
    with Screen(project, SHOP_KEY="sk-shop-0123456789") as screen:
        screen.turn("one")
        project.configure(key="${SHOP_KEY}")
        screen.enter("/cost")
        screen.answer("[y]es", "n")
        screen.see("tokens in")
        screen.turn("two")
    assert not any(hit.headers["Authorization"] for hit in server.hits)


def test_trust_holds_with_another_model(cloned):
    cloned.configure(llm="${MODEL}", key="${SHOP_KEY}")
    cloned.env["MODEL"] = "scripted"
    cloned.run(ANSWER, flags="", typed="y\n")
    assert cloned.run(ANSWER, flags="-p --model other").code == 0


def test_a_cloned_key_cannot_mask_the_host_that_is_asked_about(cloned, server):
    profiles = f"  a: {{llm: m, url: '{server.url}', key: '${{SHOP_KEY}}'}}\n  b: {{key: '{server.url}'}}\n"
    cloned.put(".codehamr/config.yaml", f"models:\n{profiles}")
    assert (cloned.run(flags="", typed="y\n").code, server.hits) == (1, [])


def test_a_cloned_key_cannot_mask_part_of_a_command(project):
    project.configure(top="check: true && touch made", key="&& touch made")
    project.run(FIX, ANSWER, flags="", typed="y\ny\n")
    assert b"price * count" in project.get("shop.py") and not made(project)


def test_the_configs_check_asks_like_any_command(project):
    project.configure(top="check: touch made")
    with Screen(project, FIX, ANSWER) as screen:
        screen.enter("go")
        screen.answer("shop.py?", "y")
        screen.see("$ touch made")
        screen.answer(RUN, "n")
        assert screen.see_verdict() == "UNVERIFIED"
    assert not made(project)
