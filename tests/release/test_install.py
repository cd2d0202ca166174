"""install.sh and install.cmd, against a loopback release server."""

import os
import re
import shutil

import pytest

import codehamr
from releases import (
    BINARY,
    CURRENT,
    FUTURE,
    ROOT,
    STAMP,
    WINDOWS,
    WITH_BINARY,
    Site,
    needs_posix,
    one_worker,
    without_write_access,
)

pytestmark = [
    one_worker,
    pytest.mark.skipif(WINDOWS and not WITH_BINARY, reason="install.cmd needs CODEHAMR_TEST_BINARY=1"),
    pytest.mark.skipif(not (shutil.which("curl") or shutil.which("wget")), reason="needs curl or wget"),
]
INSTALLER = "install.cmd" if WINDOWS else "install.sh"
FORM = BINARY if WITH_BINARY else "codehamr.pyz"


@pytest.fixture
def site(tmp_path, tmp_path_factory):
    with Site(tmp_path, tmp_path_factory) as site:
        site.publish(FUTURE)
        yield site


def install(site, *arguments, script=None, wrapper=()):
    script = (site.assets[INSTALLER] if script is None else script).decode()
    if WINDOWS:
        (site.folder / INSTALLER).write_bytes(script.encode())
        return site.run("cmd", "/c", site.folder / INSTALLER)
    return site.run(*wrapper, "sh", "-s", "--", *arguments, input=script)  # as from curl


def fake_program(site, name, body):
    """Puts a shell script first on the user's PATH."""
    path = site.folder / "fakes" / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    site.env["PATH"] = f"{path.parent}:{site.env['PATH']}"
    return path


def fake_platform(site, system, machine):
    fake_program(site, "uname", f'if [ "$1" = -s ]; then echo {system}; else echo {machine}; fi')


def test_a_first_install_works_and_says_how_to_set_path(site):
    result = install(site)
    assert result.returncode == 0, result
    assert site.holds_only(FORM, FUTURE)
    assert site.run(site.target, "--version").stdout == f"codehamr {FUTURE}\n"
    assert "PATH" in result.stdout and str(site.target.parent) in result.stdout.splitlines()[-1]
    assert not [path for path in site.home.iterdir() if path.is_file()]  # no shell profile


def test_an_earlier_version_is_replaced_and_a_good_path_gets_no_advice(site):
    site.place(FORM, CURRENT)
    site.env["PATH"] = f"{site.target.parent}{os.pathsep}{site.env['PATH']}"
    result = install(site)
    assert site.holds_only(FORM, FUTURE), result
    assert "PATH" not in result.stdout


def test_without_a_prefix_it_installs_in_the_home_folder(site):
    del site.env["PREFIX"]
    assert install(site).returncode == 0
    assert (site.home / ("Programs/codehamr/codehamr.exe" if WINDOWS else ".local/bin/codehamr")).is_file()


def test_the_stamp_is_used_when_nothing_overrides_it(site):
    del site.env["CODEHAMR_RELEASES_URL"]
    assert STAMP.encode() in site.assets[INSTALLER]
    result = install(site, script=site.assets[INSTALLER].replace(STAMP.encode(), site.releases_url.encode()))
    assert site.holds_only(FORM, FUTURE), result


def test_the_copy_in_a_clone_has_no_default_source(site):
    del site.env["CODEHAMR_RELEASES_URL"]
    result = install(site, script=(ROOT / INSTALLER).read_bytes())
    assert result.returncode == 1 and "CODEHAMR_RELEASES_URL" in result.stderr
    assert not site.target.exists()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("wrong sum", "SHA-256"),
        ("no sum", "SHA-256"),
        ("cut download", "could not download"),
        ("missing file", "could not download"),
        ("broken program", "does not run"),
    ],
)
def test_a_bad_release_leaves_the_program_in_place(site, fault, message):
    site.place(FORM, CURRENT)
    for name in {FORM, "codehamr.pyz"}:
        site.spoil(name, fault)
    result = install(site)
    assert result.returncode == 1 and message in result.stderr, result
    assert site.holds_only(FORM, CURRENT)


def test_a_read_only_folder_leaves_the_program_in_place(site):
    site.place(FORM, CURRENT)
    result = install(site, wrapper=without_write_access(site.target.parent))
    assert result.returncode == 1 and "cannot write" in result.stderr and "PREFIX" in result.stderr
    assert site.holds_only(FORM, CURRENT)


def test_an_older_release_leaves_the_program_in_place(site):
    site.place(FORM, FUTURE)
    site.publish(CURRENT)
    result = install(site)
    assert result.returncode == 0 and "newer than the release" in result.stdout, result
    assert site.holds_only(FORM, FUTURE)


@needs_posix
def test_a_script_cut_off_in_the_pipe_does_nothing(site):
    script = site.assets[INSTALLER].rstrip()
    for length in [*range(0, len(script), 400), *range(len(script) - 16, len(script))]:
        install(site, script=script[:length])
    assert not site.hits and not site.home.exists()


@needs_posix
@pytest.mark.parametrize(
    ("system", "machine"), [("Linux", "x86_64"), ("Linux", "aarch64"), ("Darwin", "x86_64"), ("Darwin", "arm64")]
)
def test_install_sh_picks_the_asset_that_the_program_names(site, system, machine):
    name = codehamr.binary_name(system, machine)
    site.put_summed(name, f"#!/bin/sh\necho codehamr {FUTURE}\n".encode())
    fake_platform(site, system, machine)
    assert install(site).returncode == 0
    assert site.downloads() == ["SHA256SUMS", name]
    assert site.target.read_bytes() == site.assets[name]


def test_install_cmd_picks_the_asset_that_the_program_names():
    picks = dict(re.findall(r'"%MACHINE%"=="(\w+)" set "ASSET=(.*)"', (ROOT / "install.cmd").read_text()))
    assert picks == {machine: codehamr.binary_name("Windows", machine) for machine in ("AMD64", "ARM64")}


@needs_posix
@pytest.mark.parametrize(("system", "machine"), [("FreeBSD", "amd64"), ("Linux", "riscv64")])
def test_a_platform_without_a_binary_gets_the_zipapp(site, system, machine):
    fake_platform(site, system, machine)
    assert install(site).returncode == 0
    assert site.holds_only("codehamr.pyz", FUTURE)


@needs_posix
def test_a_binary_that_does_not_start_gives_way_to_the_zipapp(site):
    site.put_summed(BINARY, b"#!/lib/a-loader-this-system-lacks\n")
    result = install(site)
    assert result.returncode == 0 and "TMPDIR" in result.stderr
    assert site.holds_only("codehamr.pyz", FUTURE)


@needs_posix
def test_the_zipapp_can_be_asked_for(site):
    assert install(site, "--zipapp").returncode == 0
    assert site.downloads() == ["SHA256SUMS", "codehamr.pyz"]
    assert site.holds_only("codehamr.pyz", FUTURE)


@needs_posix
def test_another_codehamr_earlier_on_path_is_pointed_out(site):
    site.env["PATH"] = f"{site.target.parent}:{site.env['PATH']}"
    other = fake_program(site, "codehamr", "echo another program")
    assert f"{other} comes earlier" in install(site).stdout
