"""Files that a read asks about, and keys that are never shown."""

import pytest

import codehamr
from project import ANSWER, GIVE_UP
from server import edit, flat, read, refusal, write

SECRET = "the combination is 4711"
ASKING = """.env .ENV .env.local .env.production prod.env api/.env .envrc .netrc .npmrc server.pem tls.key
    example.com.key id_rsa deploy/id_ed25519_work .ssh .ssh/config .ssh/example .aws/credentials
    .codehamr/config.yaml .codehamr/sessions/a.jsonl src/../.env .. ../shop-two/a /""".split()
FREE = """. shop.py .env.example .env.sample .env.local.template example.env id_rsa.pub env.py environment.yml
    keys.py monkey src/key.rs ../shop/shop.py .gitignore docs/ssh.md""".split()


def asks(path):
    return bool(codehamr.why_reading_asks(path, codehamr.Places()))


def test_a_read_asks_outside_the_project_and_where_secrets_usually_are(here):
    assert [name for name in ASKING + FREE if asks(here.dir / name)] == ASKING


@pytest.mark.parametrize(
    ("name", "target", "expected"),
    [
        ("notes.txt", ".env", True),
        (".env.example", ".env", True),
        (".env", "config/values", True),
        ("notes.txt", "../elsewhere", True),
        ("notes.txt", "shop.py", False),
    ],
)
def test_a_link_is_judged_by_its_name_and_by_where_it_leads(here, name, target, expected):
    (here.dir / name).symlink_to(target)
    assert asks(here.dir / name) == expected


def test_a_secret_folder_that_is_a_link_still_asks(here):
    """Dotfile managers keep ~/.aws as a link to a folder with an ordinary name."""
    here.put("dotfiles/aws/credentials", SECRET)
    (here.dir / ".aws").symlink_to("dotfiles/aws")
    assert asks(here.dir / ".aws/credentials")


def test_in_the_home_folder_keys_and_the_users_config_ask(here, monkeypatch):
    monkeypatch.chdir(here.base)
    names = [".ssh/id_ed25519", "settings/config.yaml", "settings/undo/objects/a", "shop/shop.py"]
    assert [asks(here.base / name) for name in names] == [True, True, True, False]


@pytest.mark.parametrize("flags", ["-p", "-p --readonly"])
def test_no_file_tool_shows_a_secret_unasked(project, server, flags):
    files = [".env", "keys/id_rsa", "../elsewhere/private.txt"]
    for name in files:
        project.put(name, f"{SECRET}\n")
    (project.dir / "door").symlink_to(files[2])
    paths = [*files, "door", "~/elsewhere/private.txt"]
    calls = [*map(read, paths), *(edit(path, "the combination was", "x") for path in paths)]
    others = [write(".env", "x"), edit(".env", "", "x"), read("../shop/shop.py")]
    result = project.run([*calls, *others], GIVE_UP, flags=flags)
    assert ["denied" in text.lower() for text in project.results[: len(calls)]] == [True] * len(calls)
    assert "price + count" in project.results[-1]
    assert SECRET not in flat(server.requests[-1]) + result.out + result.err


def test_an_approved_read_covers_that_one_call(project):
    project.put(".env", SECRET)
    result = project.run([read(".env"), read(".env")], ANSWER, flags="", typed="y\nn\n")
    assert [SECRET in text for text in project.results] == [True, False]
    assert "[a]lways" not in result.out


def test_a_short_key_is_hidden_in_a_servers_error(project):
    project.configure(key="sk-1234")
    result = project.run(refusal(401, "Invalid key: sk-1234"))
    assert "Invalid key" in result.err
    assert "sk-1234" not in result.out + result.err


def test_the_key_of_an_unused_profile_is_hidden_too(project, server):
    project.put(".env", "OTHER_KEY=sk-other-0123456789\n")
    config = project.dir / ".codehamr" / "config.yaml"
    config.write_text(config.read_text() + "  other: {llm: big, url: 'https://model.invalid', key: '${OTHER_KEY}'}\n")
    project.run(read(".env"), ANSWER)
    assert "OTHER_KEY=" in project.results[0]
    assert "sk-other" not in project.results[0]
