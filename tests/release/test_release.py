"""build.py and what it builds."""

import hashlib
import re
import select
import shutil
import ssl
import subprocess
import sys
import zipfile

import pytest
import yaml

import codehamr
from releases import (
    BINARY,
    CURRENT,
    FORMS,
    ROOT,
    STAMP,
    WINDOWS,
    WITH_BINARY,
    build,
    built_release,
    copy_project,
    needs_binary,
    needs_posix,
    one_worker,
)
from server import ModelServer, bash, read, say
from smoke import environment, execute, make_project, smoke

pytestmark = one_worker
WHEEL = f"codehamr-{CURRENT}-py3-none-any.whl"


@pytest.fixture
def release(tmp_path_factory):
    return built_release(tmp_path_factory.getbasetemp(), CURRENT)


def command_for(path):
    # -S hides the installed PyYAML, so the zipapp has to bring its own.
    return {".py": [sys.executable, path], ".pyz": [sys.executable, "-S", path]}.get(path.suffix, [path])


@pytest.mark.parametrize("form", FORMS)
def test_each_form_completes_turns_away_from_the_checkout(release, tmp_path, form):
    assert smoke(command_for(release / form), tmp_path) == f"codehamr {CURRENT}"


def test_the_wheel_installs_a_working_command(release, tmp_path):
    site = tmp_path / "site"
    result = execute([sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, release / WHEEL])
    assert result.returncode == 0, result.stderr
    assert smoke([site / "bin" / "codehamr"], tmp_path, PYTHONPATH=site) == f"codehamr {CURRENT}"


def test_a_release_holds_every_asset_with_its_sum(release):
    sums = dict(reversed(line.split("  ")) for line in (release / "SHA256SUMS").read_text().splitlines())
    portable = {"codehamr.py", "codehamr.pyz", WHEEL, "install.sh", "install.cmd", "VERSION"}
    assert set(sums) == portable | ({BINARY} if WITH_BINARY else set())
    assert sums == {name: hashlib.sha256((release / name).read_bytes()).hexdigest() for name in sums}
    assert (release / "VERSION").read_text() == f"{CURRENT}\n"


@pytest.mark.parametrize("name", ["codehamr.py", "install.sh", "install.cmd"])
def test_a_released_source_differs_only_by_its_stamp(release, name):
    released = (release / name).read_bytes()
    assert released.count(STAMP.encode()) == 1
    assert released.replace(STAMP.encode(), b"") == (ROOT / name).read_bytes()


def test_the_wheel_holds_the_unstamped_module_alone(release):
    with zipfile.ZipFile(release / WHEEL) as wheel:
        assert [name for name in wheel.namelist() if ".dist-info/" not in name] == ["codehamr.py"]
        assert wheel.read("codehamr.py") == (ROOT / "codehamr.py").read_bytes()


def test_a_stamp_that_would_need_quoting_is_refused(tmp_path):
    result = build(copy_project(tmp_path / "copy"), "release", 'https://example.invalid/"$HOME')
    assert result.returncode == 1 and "not a plain http(s) address" in result.stderr


@needs_posix
def test_the_zipapp_is_reproducible_and_free_of_compiled_code(release, tmp_path):
    project = copy_project(tmp_path / "elsewhere")
    result = build(project, "release", STAMP, wrapper=["sh", "-c", 'umask 077; exec "$@"', "sh"], TZ="Asia/Tokyo")
    assert result.returncode == 0, result.stderr
    assert (project / "dist" / "codehamr.pyz").read_bytes() == (release / "codehamr.pyz").read_bytes()
    with zipfile.ZipFile(release / "codehamr.pyz") as archive:
        assert not [name for name in archive.namelist() if name.endswith((".so", ".pyd", ".pyc"))]


def test_run_works_in_the_callers_folder_and_passes_on_output_and_status(tmp_path):
    with ModelServer() as server:
        project = make_project(tmp_path / "project", server)
        (project / "here.txt").write_text("the caller's file")
        server.script(read("here.txt"), say("Read it."))
        options = {"cwd": project, "CODEHAMR_HOME": tmp_path / "home", "CODEHAMR_URL": server.url}
        result = build(ROOT, "run", "-p", "Read here.txt.", **options)
        assert (result.returncode, result.stdout.strip()) == (0, "Read it."), result
        assert "the caller's file" in str(server.requests[-1])
        assert build(ROOT, "run", "--no-such-option", **options).returncode == 2


@needs_binary
def test_install_puts_the_binary_under_the_prefix(tmp_path):
    result = build(copy_project(tmp_path / "copy"), "install", PREFIX=tmp_path / "prefix")
    assert result.returncode == 0, result.stderr
    [installed] = (tmp_path / "prefix" / "bin").iterdir()
    assert installed.name == ("codehamr.exe" if WINDOWS else "codehamr")
    assert execute([installed, "--version"], env=environment(tmp_path)).stdout == f"codehamr {CURRENT}\n"


@needs_binary
@needs_posix
def test_the_binary_needs_no_python_on_path(release, tmp_path):
    (tmp_path / "bin").mkdir()
    for name in ("bash", "sh"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    assert smoke([release / BINARY], tmp_path, PATH=tmp_path / "bin") == f"codehamr {CURRENT}"


@needs_binary
@needs_posix
def test_killing_the_binary_leaves_no_agent_behind(release, tmp_path):
    """An agent that outlived its launcher would hold stderr open, for as long as its stdin stays open."""
    options = {"cwd": tmp_path, "env": environment(tmp_path / "home", TMPDIR=tmp_path)}
    command = [release / BINARY, "-p", "Hello."]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, **options) as process:
        assert b"waiting for piped input" in process.stderr.readline()
        process.kill()
        assert select.select([process.stderr], [], [], 30)[0] and process.stderr.read() == b""


@needs_posix
@pytest.mark.parametrize("form", FORMS[1:])
@pytest.mark.parametrize("variables", [{}, {"LD_LIBRARY_PATH": "/the/users/libraries"}])
def test_commands_see_the_same_environment_as_under_the_script(release, tmp_path, form, variables):
    def seen(name):
        server.script(bash(f"env >'{tmp_path}/seen'"), say("Looked."))
        env = environment(tmp_path / "home", **variables)
        execute([*command_for(release / name), "--yolo", "-p", "Look."], cwd=project, env=env)
        lines = (tmp_path / "seen").read_text().splitlines()
        (tmp_path / "seen").unlink()
        return {line for line in lines if not line.startswith(("__CF_", "__PYVENV_"))}  # macOS adds these

    with ModelServer() as server:
        project = make_project(tmp_path / "project", server)
        assert seen(form) == seen("codehamr.py")


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
@pytest.mark.parametrize("form", FORMS)
def test_https_trusts_only_the_given_authority(release, tmp_path, form):
    key, certificate, config = tmp_path / "key.pem", tmp_path / "certificate.pem", tmp_path / "openssl.cnf"
    config.write_text("[req]\ndistinguished_name=name\nprompt=no\n[name]\nCN=test\n[ip]\nsubjectAltName=IP:127.0.0.1\n")
    request = "openssl req -x509 -newkey rsa:2048 -nodes -extensions ip".split()
    execute([*request, "-config", config, "-keyout", key, "-out", certificate], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    command = command_for(release / form)
    smoke(command, tmp_path, tls, SSL_CERT_FILE=certificate)
    with ModelServer(tls=tls) as server:
        project = make_project(tmp_path / "untrusting", server)
        result = execute([*command, "-p", "Hello."], cwd=project, env=environment(tmp_path / "home"))
    assert result.returncode == 1 and "certificate" in result.stderr.lower() and not server.hits


def test_the_workflow_builds_the_six_binaries_that_the_program_names():
    platforms = {
        "ubuntu-24.04": ("Linux", "x86_64"),
        "ubuntu-24.04-arm": ("Linux", "aarch64"),
        "macos-15-intel": ("Darwin", "x86_64"),
        "macos-15": ("Darwin", "arm64"),
        "windows-2025": ("Windows", "AMD64"),
        "windows-11-arm": ("Windows", "ARM64"),
    }
    workflow = yaml.safe_load((ROOT / ".github" / "workflows" / "release.yml").read_text())
    assets = {row["runner"]: row["asset"] for row in workflow["jobs"]["binary"]["strategy"]["matrix"]["include"]}
    assert assets == {runner: codehamr.binary_name(*platform) for runner, platform in platforms.items()}
    assert len(set(assets.values())) == 6


def test_the_scripts_inline_metadata_agrees_with_pyproject():
    script, project = (ROOT / "codehamr.py").read_text("utf-8"), (ROOT / "pyproject.toml").read_text()
    for key in ("requires-python", "dependencies"):
        inline, declared = re.search(f"(?m)^# {key} = (.*)", script), re.search(f"(?m)^{key} = (.*)", project)
        assert inline[1].lower() == declared[1].lower()
