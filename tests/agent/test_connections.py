"""Where a request and its key may go: redirects, proxies, certificates, and what children inherit."""

import shutil
import ssl
import subprocess
import sys

import pytest

from project import ANSWER, GIVE_UP, LAUNCH
from server import ModelServer, Reply, bash, flat, read, refusal, write

KEY = "sk-test-0123456789abcdef"


def redirect(url):
    return Reply([], 307, {"Location": url})


def test_a_key_follows_a_redirect_only_to_the_same_scheme_host_and_port(local, server):
    local.configure(key=KEY)
    with ModelServer() as other:
        other.pages["/v1/responses"] = redirect(f"http://localhost:{server.server_port}/renamed/responses")
        server.pages["/v1/responses"] = redirect("/moved/responses")
        server.pages["/moved/responses"] = redirect(f"{other.url}/v1/responses")
        assert local.run(ANSWER).code == 0
    keyed = {hit.path: "Authorization" in hit.headers for hit in server.hits if hit.method == "POST"}
    assert keyed == {"/v1/responses": True, "/moved/responses": True, "/renamed/responses": False}
    assert ["Authorization" in hit.headers for hit in other.hits] == [False]


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_no_kind_of_redirect_hands_on_the_key_or_drops_the_body(local, server, status):
    local.configure(key=KEY)
    with ModelServer() as other:
        for path in ("/v1/responses", "/v1/models", "/api/ps", "/props"):
            server.pages[path] = Reply([], status, {"Location": other.url + path})
        assert local.run().code == 0
    assert len(other.requests) == 1 < len(other.hits)
    assert not any("Authorization" in hit.headers for hit in other.hits)


def test_a_key_does_not_follow_the_session_to_another_profile(local, server):
    local.configure(key=KEY)
    with ModelServer() as other:
        local.put("../settings/config.yaml", f"models:\n  other:\n    llm: scripted\n    url: {other.url}\n")
        local.run(ANSWER)
        assert local.run(flags="-p --resume --model other").code == 0
    assert "It adds them." in flat(other.requests[0])
    assert not any("Authorization" in hit.headers for hit in other.hits)


@pytest.mark.parametrize("location", ["/v1/responses", "file://{}/shop.py", "http://[broken"])
def test_a_redirect_that_leads_nowhere_is_an_error(local, server, location):
    server.pages["/v1/responses"] = redirect(location.format(local.dir))
    result = local.run()
    assert result.code == 1
    assert "price" not in result.out


@pytest.mark.parametrize("source", ["literal", "environment", ".env"])
def test_a_key_is_never_printed_logged_saved_or_shown_to_the_model(local, server, source):
    local.configure(top="logging: true", key=KEY if source == "literal" else "${THE_KEY}")
    local.put(".env", f"THE_KEY={KEY}\n")
    local.env |= {"THE_KEY": KEY} if source == "environment" else {}
    looks = [bash("env; cat .env"), read(".env"), read(".codehamr/config.yaml")]
    result = local.run(looks, refusal(401, f"Incorrect key: {KEY}"))
    kept = [path.read_text() for path in local.dir.glob(".codehamr/**/*.*") if path.name != "config.yaml"]
    assert server.hits[-1].headers["Authorization"] == f"Bearer {KEY}"
    assert KEY not in "".join([result.out, result.err, flat(server.requests[-1]), *kept])


@pytest.mark.parametrize("rewrite", [lambda text: write(".env", text), lambda text: bash(f"echo '{text}' > .env")])
def test_a_hidden_key_is_not_written_over_the_real_one(local, rewrite):
    local.configure(key="${THE_KEY}")
    local.put(".env", f"THE_KEY={KEY}\n")
    local.run(read(".env"), lambda request: rewrite(request["input"][-1]["output"][2:] + "\nB=1\n"), GIVE_UP)
    assert KEY.encode() in local.get(".env")


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_proxy_is_not_used_for_this_machine(local, server, host):
    local.configure(url=f"http://{host}:{server.server_port}")
    with ModelServer() as proxy:
        local.env |= dict.fromkeys(("http_proxy", "HTTP_PROXY", "all_proxy"), proxy.url)
        assert (local.run(ANSWER).code, proxy.hits) == (0, [])


def test_other_hosts_are_reached_through_the_proxy(local, server):
    local.configure(url="http://model.invalid:8000")
    local.env["http_proxy"] = server.url
    assert local.run(ANSWER).code == 0
    assert server.hits[-1].path == "http://model.invalid:8000/v1/responses"


SILENT_RESOLVER = """import os, signal, socket, threading
def getaddrinfo(*address):
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})  # as deaf as the C library
    os.kill(os.getpid(), signal.SIGINT)
    threading.Event().wait()
socket.getaddrinfo = getaddrinfo
"""
FAILING_RESOLVER = """import socket
def getaddrinfo(*address):
    raise socket.gaierror(socket.EAI_NONAME, "no such name")
socket.getaddrinfo = getaddrinfo
"""


@pytest.mark.parametrize(
    ("resolver", "code", "said"), [(SILENT_RESOLVER, 130, "cancelled"), (FAILING_RESOLVER, 1, "no such name")]
)
def test_a_name_lookup_can_be_cancelled_and_its_failure_is_named(project, resolver, code, said):
    project.env |= {"CODEHAMR_URL": "http://model.invalid:8000"}
    command = [sys.executable, "-c", resolver + LAUNCH, "--json", "-p", "hi"]
    ended = subprocess.run(command, cwd=project.dir, env=project.env, input=b"", capture_output=True, timeout=60)
    assert ended.returncode == code and said.encode() in ended.stdout.splitlines()[-1]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
@pytest.mark.parametrize(
    ("name", "trusted", "works"),
    [("IP:127.0.0.1", True, True), ("IP:127.0.0.1", False, False), ("DNS:model.invalid", True, False)],
)
def test_a_certificate_must_be_trusted_and_match_the_host(project, name, trusted, works):
    certificate, key = project.base / "certificate.pem", project.base / "key.pem"
    request = f"req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName={name}"
    project.sh(f"openssl {request} -keyout {key} -out {certificate} 2>&1")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    project.env |= {"SSL_CERT_FILE": str(certificate)} if trusted else {}
    with ModelServer(tls=context) as secure:
        project.configure(url=secure.url)
        result = project.run()
    assert (result.code == 0, bool(secure.hits)) == (works, works)
    assert works or "SSL_CERT_FILE" in result.verdict["reason"]


@pytest.mark.parametrize("original", ["/users/lib", None])
def test_a_frozen_build_gives_commands_the_users_library_path(project, server, original):
    project.env |= {"LD_LIBRARY_PATH": "/bundle"} | ({"LD_LIBRARY_PATH_ORIG": original} if original else {})
    server.script(bash("echo path=${LD_LIBRARY_PATH-unset}"), ANSWER)
    command = [sys.executable, "-c", f"import sys; sys.frozen = True; {LAUNCH}", "--yolo", "-p", "hi"]
    subprocess.run(command, cwd=project.dir, env=project.env, input=b"", capture_output=True, check=True)
    assert f"path={original or 'unset'}" in project.results[0]
