"""From an empty folder and no config to a first answer."""

import contextlib
import select
import shutil
import socket
import socketserver
import ssl
import subprocess
import threading

import pytest
import yaml

from project import ANSWER
from screen import ENTER, Screen, ctrl, pasted, prompts
from server import ModelServer, Reply, refusal

KEY = "sk-or-v1-0123456789abcdef"
MENU, MODELS = "Type a number", "Which model?"


class Tunnel(socketserver.StreamRequestHandler):
    """A proxy that joins every CONNECT to the server's `target`, whichever host was asked for."""

    def handle(self):
        self.server.asked.append(self.rfile.readline().split()[1].decode())
        while self.rfile.readline().strip():
            pass
        with contextlib.suppress(OSError), socket.create_connection(self.server.target) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            peer = {self.connection: far, far: self.connection}
            while data := (source := select.select(list(peer), [], [])[0][0]).recv(1 << 16):
                peer[source].sendall(data)


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl command")
    folder = tmp_path_factory.mktemp("tls")
    (folder / "request.cnf").write_text(
        "[req]\nprompt = no\ndistinguished_name = name\nx509_extensions = extensions\n[name]\nCN = openrouter.ai\n"
        "[extensions]\nsubjectAltName = DNS:openrouter.ai\n"
    )
    command = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -config request.cnf -keyout key.pem -out cert.pem"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder / "cert.pem", folder / "key.pem"


@pytest.fixture
def fresh(project):
    """No config anywhere, and the server in place of the default one."""
    shutil.rmtree(project.dir / ".codehamr")
    project.env["CODEHAMR_URL"] = project.server.url
    project.server.script(ANSWER)
    return project


@pytest.fixture
def openrouter(fresh, certificate):
    """Nothing listens at the local address, and openrouter.ai leads to this server."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*certificate)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        nowhere = f"http://127.0.0.1:{unused.getsockname()[1]}"
        with ModelServer(tls=tls) as remote, socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as proxy:
            proxy.target, proxy.asked, proxy.daemon_threads = remote.server_address, [], True
            threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
            remote.pages["/api/v1/models"] = {"data": [{"id": "maker/small"}, {"id": "maker/large"}]}
            remote.script(ANSWER)
            fresh.env |= {
                "CODEHAMR_URL": nowhere,
                "https_proxy": f"http://127.0.0.1:{proxy.server_address[1]}",
                "SSL_CERT_FILE": str(certificate[0]),
            }
            yield remote
            proxy.shutdown()
    assert set(proxy.asked) <= {"openrouter.ai:443"}
    assert not remote.faults


def project_config(project):
    return yaml.safe_load(project.get(".codehamr/config.yaml"))


def files_holding(project, text):
    return [path for path in project.base.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_a_server_with_the_default_model_needs_no_question(fresh, server):
    server.pages["/v1/models"] = {"data": [{"id": "qwen3.8:27b"}]}
    with Screen(fresh) as screen:
        assert screen.turn("go") == "unchanged"
    local = {"llm": "qwen3.8:27b", "url": "http://localhost:11434", "key": "", "context_size": 262144}
    assert project_config(fresh) == {"active": "local", "models": {"local": local}}
    assert (fresh.dir / ".codehamr").stat().st_mode & 0o777 == 0o700
    assert fresh.sh("git status --porcelain") == ""


def test_a_server_without_the_model_offers_its_own_and_the_choice_is_kept(fresh, server):
    server.pages["/v1/models"] = {"data": [{"id": "tiny:1b"}, {"id": "coder:7b"}]}
    with Screen(fresh, flags="'my first prompt'", ready=MODELS) as screen:
        screen.see("has no qwen3.8:27b", "1 tiny:1b", "2 coder:7b")
        screen.answer(MODELS, "2")
        screen.see("It adds them.")
        screen.quit()
    assert (server.requests[0]["model"], prompts(server.requests[0])) == ("coder:7b", ["my first prompt"])
    assert project_config(fresh)["models"]["local"]["url"] == "http://localhost:11434"
    with Screen(fresh) as screen:
        screen.turn("again")
    assert server.requests[1]["model"] == "coder:7b"


@pytest.mark.parametrize("key", [ctrl("c"), ctrl("d")], ids=["ctrl c", "ctrl d"])
def test_leaving_the_first_question_does_not_send_the_first_prompt(fresh, server, key):
    with Screen(fresh, flags="'my first prompt'", ready=MODELS) as screen:
        screen.see_question(MODELS)
        screen.send(key)
        screen.see("cancelled")
        screen.send(ctrl("d"))
        assert screen.see_exit() == 0
    assert not server.requests


@pytest.mark.parametrize("variable", ["CODEHAMR_URL", "MODEL"])
def test_a_choice_is_not_saved_over_what_the_environment_named(project, server, variable):
    project.configure(llm="${MODEL}" if variable == "MODEL" else "absent")
    project.env[variable] = "absent" if variable == "MODEL" else server.url
    before = project.get(".codehamr/config.yaml")
    with Screen(project, flags="--yolo", ready=MODELS) as screen:
        screen.answer(MODELS, "1")
        screen.see_status("scripted")
    assert project.get(".codehamr/config.yaml") == before


def test_a_slow_server_without_the_model_still_leads_to_a_choice(fresh, server):
    server.pages["/v1/models"] = Reply([1.5, b'{"data": [{"id": "tiny:1b"}]}'])
    with Screen(fresh, ready="has no qwen3.8:27b") as screen:
        screen.see_question(MODELS)


def test_a_server_without_any_model_says_how_to_get_one(fresh, server):
    server.pages["/v1/models"] = {"data": None}
    with Screen(fresh, ready="ollama pull qwen3.8:27b") as screen:
        screen.quit()


@pytest.mark.parametrize("key", [ENTER, ctrl("c")], ids=["enter", "ctrl c"])
def test_without_a_server_the_advice_can_be_skipped(fresh, openrouter, key):
    with Screen(fresh, ready=MENU) as screen:
        screen.see("No model server answers", "ollama serve", "OpenRouter")
        screen.see_question(MENU)
        screen.send(key)
        screen.see_question_closed(MENU)
        assert screen.turn("go") == "ERROR"
        screen.quit()
    assert not openrouter.hits
    assert not (fresh.home / "config.yaml").exists()


def test_a_server_that_was_started_meanwhile_is_found(fresh, server):
    server.pages["/v1/models"] = {"data": [{"id": "tiny:1b"}]}
    with socketserver.TCPServer(("127.0.0.1", 0), server.RequestHandlerClass, bind_and_activate=False) as late:
        late.server_bind()
        late.hits, late.reply_to = server.hits, server.reply_to
        with Screen(fresh, ready=MENU, CODEHAMR_URL=f"http://127.0.0.1:{late.server_address[1]}") as screen:
            late.server_activate()
            threading.Thread(target=late.handle_request, daemon=True).start()
            screen.answer(MENU, "1")
            screen.see("1 tiny:1b", MODELS)


def test_an_openrouter_key_is_hidden_saved_privately_and_used(fresh, openrouter):
    with Screen(fresh, ready=MENU) as screen:
        screen.answer(MENU, "2")
        screen.see_question("key")
        screen.send(KEY[:9], pasted(KEY[9:] + "\n"), ENTER)
        screen.answer(MODELS, "large")
        screen.see_status("maker/large")
        assert screen.turn("go") == "unchanged"
        screen.quit()
        assert b"sk-or" not in screen.raw and KEY[9:].encode() not in screen.raw
    saved = fresh.home / "config.yaml"
    assert files_holding(fresh, KEY) == [saved]
    assert (saved.stat().st_mode & 0o777, fresh.home.stat().st_mode & 0o777) == (0o600, 0o700)
    assert (openrouter.hits[-1].path, openrouter.requests[0]["model"]) == ("/api/v1/responses", "maker/large")
    assert openrouter.hits[-1].headers["Authorization"] == f"Bearer {KEY}"

    assert project_config(fresh)["active"] == "openrouter"
    del fresh.env["CODEHAMR_URL"]
    with Screen(fresh) as screen:
        screen.turn("again")
    assert prompts(openrouter.requests[1]) == ["again"]


def test_a_key_in_the_environment_is_saved_as_a_reference(fresh, openrouter):
    with Screen(fresh, ready=MENU, OPENROUTER_API_KEY=KEY) as screen:
        screen.answer(MENU, "2")
        screen.answer(MODELS, "1")
        screen.turn("go")
        assert KEY not in screen.quit()
    saved = yaml.safe_load((fresh.home / "config.yaml").read_text())
    assert saved["models"]["openrouter"]["key"] == "${OPENROUTER_API_KEY}"
    assert not files_holding(fresh, KEY)
    assert openrouter.hits[-1].headers["Authorization"] == f"Bearer {KEY}"


def test_a_wrong_key_is_not_saved(fresh, openrouter):
    """OpenRouter lists its models to anyone, so the list proves no key."""
    openrouter.pages["/api/v1/responses"] = openrouter.pages["/api/v1/key"] = refusal(401, "User not found")
    with Screen(fresh, ready=MENU) as screen:
        screen.answer(MENU, "2")
        screen.see_question("key")
        screen.send(KEY, ENTER)
        screen.answer(MODELS, "1")
        screen.see("User not found")
        assert "config.yaml" not in screen.quit()
    assert not files_holding(fresh, KEY)


def test_an_empty_key_saves_no_profile(fresh, openrouter):
    with Screen(fresh, ready=MENU) as screen:
        screen.answer(MENU, "2")
        screen.see_question("key")
        screen.send(ENTER)
        screen.see_question(MENU)
    assert not (fresh.home / "config.yaml").exists()


def test_a_server_at_another_address_is_saved_even_after_a_typo(fresh, server, openrouter):
    with Screen(fresh, ready=MENU) as screen:
        screen.answer(MENU, "3")
        screen.answer("address", "not a url")
        screen.see("http://host:port")
        screen.answer(MENU, "3")
        screen.answer("address", server.url)
        screen.answer(MODELS, "1")
        assert screen.turn("go") == "unchanged"
    saved = yaml.safe_load((fresh.home / "config.yaml").read_text())
    assert saved["models"][saved["active"]]["url"] == server.url


def test_the_key_is_hidden_on_a_dumb_terminal_too(fresh, openrouter):
    with Screen(fresh, ready=MENU, TERM="dumb") as screen:
        for line, then in (("2", "(hidden)"), (KEY, MODELS), ("1", "Now using"), ("go", "It adds them.")):
            screen.send(line, ENTER)
            screen.see(then)
        assert b"sk-or" not in screen.raw
    assert openrouter.hits[-1].headers["Authorization"] == f"Bearer {KEY}"


def test_ctrl_d_at_the_menu_quits_on_a_dumb_terminal(fresh, openrouter):
    with Screen(fresh, ready=MENU, TERM="dumb") as screen:
        screen.send(ctrl("d"))
        assert screen.see_exit() == 0, screen.text
