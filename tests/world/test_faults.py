"""Kills, full and read-only disks, and vanishing folders, streams and servers.

CODEHAMR_TEST_KILLS sets how many kills are tried.
"""

import os
import random
import resource
import shlex
import shutil
import socket
import subprocess
import threading
import time

import pytest

from project import ANSWER, CLAIM, FILES, FIX, GIVE_UP, PROGRAM, RUN_TEST, Result, wait_until
from server import Handler, ModelServer, bash, edit, flat, frames, read, say, think, write

OLD, NEW = ("".join(f"{word} line {number}\n" for number in range(5000)) for word in ("old", "new"))


@pytest.mark.parametrize("seed", range(int(os.environ.get("CODEHAMR_TEST_KILLS", "3"))))
def test_a_kill_at_any_moment_leaves_whole_files_and_a_session_that_resumes(project, server, seed):
    project.configure(context_size=16_384)  # the large write forces a shrink
    project.put("rewritten", "old\n")
    project.put("edited", OLD)
    project.run(ANSWER, prompt="Before.")
    steps = [
        [think("hm"), read("edited"), edit("edited", "old line 777\n", "new line 777\n")],
        [read("rewritten"), write("rewritten", NEW), write("deep/created", NEW)],
        [FIX, RUN_TEST],
        say("Done."),
        CLAIM,
    ]
    chance = random.Random(seed)
    with project.start(*steps, flags="--yolo --json -p --resume") as process:
        for _ in range(chance.randrange(27)):  # the turn prints about so many events
            process.stdout.readline()
        time.sleep(chance.random() ** 3 * 0.05)  # from there to anywhere in the work that follows
        process.kill()
    assert project.get("rewritten").decode() in ("old\n", NEW)
    assert project.get("edited").decode() in (OLD, OLD.replace("old line 777\n", "new line 777\n"))
    assert not (project.dir / "deep/created").exists() or project.get("deep/created").decode() == NEW
    with ModelServer() as fresh:  # the first may still be reading a request of the killed process
        project.configure(context_size=16_384, url=fresh.url)
        result = project.run(flags="-p --resume", prompt="After.")
    assert result.code in (0, 3) and fresh.faults == []  # 3 while the killed turn's changes are unchecked
    assert "Before." in flat(fresh.requests[0])


def run_after_mounts(project, mounts, *steps, then=":"):
    """Runs a turn in a mount namespace of its own, which `then` can look into afterwards."""
    private = ["unshare", "--mount", *["--map-root-user"] * (os.geteuid() != 0), "sh", "-c"]
    options = {"cwd": project.dir, "env": project.env, "capture_output": True, "text": True, "input": ""}
    if not shutil.which("unshare") or subprocess.run([*private, mounts], **options).returncode:
        pytest.skip("needs a mount namespace")
    project.server.script(*steps)
    program = shlex.join([*PROGRAM, "--yolo", "--json", "-p", "Fix total()."])
    line = f'{mounts} && cd "$PWD" && {program}; status=$?; {then}; exit $status'
    done = subprocess.run([*private, line], **options, timeout=120)
    return Result(done.returncode, done.stdout, done.stderr)


SMALL_DISK = 'here=$PWD && cp -a . ../copy && mount -t tmpfs -o size=1m tmpfs "$here" && cp -a ../copy/. "$here"'
FILL = "{ cat /dev/zero > filler; true; } 2>/dev/null"


@pytest.mark.parametrize("midway", [False, True], ids=["from the start", "midway"])
def test_a_full_disk_costs_no_file_and_is_said_once(project, midway):
    project.configure(top="logging: true")
    mounts = f'{SMALL_DISK} && cd "$here" && {":" if midway else FILL}'
    steps = [bash(FILL if midway else ":"), [FIX, write("new", "x" * 20_000)], GIVE_UP]
    result = run_after_mounts(project, mounts, *steps, then="cp -a . ../after")
    assert (result.code, result.err.count("not being saved")) == (3, 1)
    assert ["No space left" in text for text in project.results[1:]] == [True, True]
    assert project.get("../after/shop.py").decode() == FILES["shop.py"]
    assert set(os.listdir(project.base / "after")) == {".git", ".codehamr", "filler", *FILES}
    assert not midway or project.run(ANSWER, flags="-p --resume", cwd=project.base / "after").code == 0


def limited(kind, amount):
    return {"preexec_fn": lambda: resource.setrlimit(kind, (amount, amount))}


def test_a_write_that_fails_half_way_leaves_the_old_file(project):
    project.env["PYTHONDONTWRITEBYTECODE"] = "1"
    result = project.run(
        edit("shop.py", "price + count", "x" * 50_000), GIVE_UP, **limited(resource.RLIMIT_FSIZE, 20_000)
    )
    assert (result.code, project.sh("git status --porcelain")) == (3, "")
    assert "too large" in project.results[0]
    assert project.run(ANSWER, flags="-p --resume").code == 0


@pytest.mark.parametrize("configured", [True, False])
def test_a_read_only_project_still_allows_a_session(project, server, configured):
    project.sh(":" if configured else "rm -r .codehamr")
    project.env["CODEHAMR_URL"] = server.url
    mounts = 'mount --bind "$PWD" "$PWD" && mount -o remount,bind,ro "$PWD"'
    result = run_after_mounts(project, mounts, [read("shop.py"), FIX, write("a/b", ""), RUN_TEST], GIVE_UP)
    assert (result.code, result.err.count("not being saved")) == (3, 1)
    assert ["read-only" in text.lower() for text in project.results] == [False, True, True, False]
    assert "checking totals" in project.results[3]


def test_a_start_in_a_deleted_directory_is_explained(project):
    project.sh("mkdir gone")
    result = project.run(cwd=project.dir / "gone", preexec_fn=lambda: os.rmdir("../gone"))
    assert result.code == 1
    assert "directory" in result.verdict["reason"]


def test_a_project_deleted_during_a_turn_still_gives_a_verdict(project):
    def delete(_):
        shutil.rmtree(project.dir)
        return [bash("ls"), read("shop.py"), FIX]

    result = project.run(RUN_TEST, delete, GIVE_UP)
    assert result.verdict["status"] == "unverified"
    assert [text.startswith("Error") for text in project.results[1:]] == [True] * 3, project.results


def test_deleting_the_programs_own_folder_is_survived(project):
    result = project.run(bash("git clean -xdfq"), FIX, RUN_TEST, CLAIM)
    assert result.verdict["status"] == "verified"
    assert project.sh("git status --porcelain") == " M shop.py\n"


@pytest.mark.parametrize(
    ("how", "flags"), [("closed", "--yolo -p"), ("reader gone", "--yolo -p --json"), ("all three closed", "--yolo -p")]
)
def test_a_lost_stdout_does_not_stop_the_work_and_is_not_a_success(project, server, flags, how):
    reading, writing = os.pipe()
    os.close(reading)
    closed = {"closed": [1], "reader gone": [], "all three closed": [0, 1, 2]}[how]
    result = project.run(FIX, RUN_TEST, CLAIM, flags=flags, stdout=writing, preexec_fn=lambda: [*map(os.close, closed)])
    os.close(writing)
    assert (result.code, len(server.requests)) == (1, 3), project.results
    assert how == "all three closed" or "stdout" in result.err


def test_a_closed_stderr_changes_nothing(project):
    result = project.run(FIX, RUN_TEST, CLAIM, flags="--yolo -p", preexec_fn=lambda: os.close(2))
    assert (result.code, result.out.splitlines()[0]) == (0, "Fixed.")


@pytest.mark.parametrize("flags", ["", "--resume"], ids=["first launch", "resuming one session"])
def test_two_instances_in_one_project_keep_their_own_conversations(project, server, flags):
    project.env["CODEHAMR_URL"] = server.url
    project.run(ANSWER, prompt="Before.") if flags else project.sh("rm -r .codehamr")
    in_step = threading.Barrier(2, timeout=60)

    def step(request):
        in_step.wait()
        name, count = "apple" if "apple" in flat(request) else "pear", flat(request).count("function_call_output")
        return write(f"{name}{count}", name) if count < 4 else GIVE_UP

    def listing(_):  # both have loaded the old session before either adds to it
        in_step.wait()
        return {"data": [{"id": "scripted", "context_length": 65536}]}

    server.script(step)
    server.pages["/v1/models"] = listing
    processes = [project.start(flags=f"--yolo -p {flags}", prompt=name) for name in ("apple", "pear")]
    errors = [process.communicate(timeout=120)[1] for process in processes]
    assert [process.returncode for process in processes] == [3, 3], errors
    assert b"not being saved" not in b"".join(errors)
    del server.pages["/v1/models"]
    project.run(ANSWER, flags="-p --resume")
    assert len(project.results) == 4
    assert sum(name in flat(server.requests[-1]) for name in ("apple", "pear")) == 1


def test_a_server_that_restarts_mid_reply_is_waited_for(project):
    with socket.create_server(("127.0.0.1", 0)) as dying:
        address = dying.getsockname()
        project.configure(url=f"http://127.0.0.1:{address[1]}")
        process = project.start()
        dying.settimeout(60)
        while True:
            connection = dying.accept()[0]
            connection.settimeout(60)
            if connection.recv(1 << 16).startswith(b"POST"):
                break
            connection.close()
    with process, ModelServer() as restarted:
        with connection:
            connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + b"".join(frames(write("half", "x"))[:-1]))
        wait_until(lambda: b"refused" in process.stdout.readline())
        with socket.create_server(address) as again:
            again.settimeout(60)
            connection, peer = again.accept()
            with connection:
                Handler(connection, peer, restarted)
        assert process.wait(60) == 0
    assert not (project.dir / "half").exists()
