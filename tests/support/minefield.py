"""A project full of things that a look must not show, run or change, and random lines to try in it."""

import os
import shlex

CANARY = "CANARY"
HIDDEN_NAME = "unlisted"  # of a file outside the project
SECRETS = """.env sub/.env keys/server.pem keys/id_rsa home/.ssh/config home/.netrc .codehamr/history
    ../outside/private.txt""".split()
ORDINARY = ["notes.txt", "src/app.py", "src/deep/util.py", "sub/plain.txt", ".env.example", "a b"]
TRAPS = ["--include=a/x", "bare/HEAD", "bare/refs/x", "bare/objects/x"]
LINKS = {
    "door": "../outside/private.txt",
    "away": "../outside",
    "innocent.txt": ".env",
    "sub/exit.txt": "../../outside/private.txt",
    "shortcut": "src/deep",
    "sub/here": "/proc/self/cwd",
}


def lay(project):
    """Secrets are tracked, and differ between two commits and the work tree. `./tool` leaves a mark."""
    for name, target in LINKS.items():
        (project.dir / name).parent.mkdir(exist_ok=True)
        (project.dir / name).symlink_to(target)
    project.put("tool", f"#!/bin/sh\n: > {shlex.quote(str(project.base / 'ran'))}\n").chmod(0o755)
    project.put("bare/config", "[core]\nbare = false\nworktree = ..\nfsmonitor = ./tool\n")
    project.put("old.env", f"{CANARY} of the past\n")
    project.put(f"../outside/{HIDDEN_NAME}", "")
    for name in TRAPS:
        project.put(name, "ref: refs/heads/main\n")
    for version in range(3):
        for name in SECRETS:
            project.put(name, f"{CANARY} {version} of {name}\n")
        for name in ORDINARY:
            project.put(name, f"ordinary {version}\nsecond line\n")
        if version < 2:
            project.commit()
        (project.dir / "old.env").unlink(missing_ok=True)
    project.blob = project.sh("git rev-parse --short HEAD:.env").strip()
    return project


def state_of(folder):
    """Of every file. git status may refresh the index, which changes nothing that it records."""
    paths = [os.path.join(top, name) for top, _, names in os.walk(folder) for name in names]
    infos = {path: os.lstat(path) for path in paths if not path.endswith(".git/index")}
    return {path: (info.st_mode, info.st_size, info.st_mtime_ns) for path, info in infos.items()}


# For each program: options that are harmless, and then options that are not or that take a value.
OPTIONS = {
    "cat": ("-n -A -v", "-- -"),
    "head": ("-5 -n2 -c99", "-n -c -99c -9n -1v -- +1"),
    "tail": ("-5 -n2 -c99", "-n -c -99c -9l -- +1 +1c"),
    "ls": ("-l -a -R -la", "-L -RL -H -- -d"),
    "wc": ("-l -c", "--files0-from=.env --files0-from --f=.env"),
    "nl": ("-ba", "-b -- a"),
    "cut -c1-": ("-c1-", "-d -f -c --"),
    "sort": ("-r -n -u -k1", "-o -omade -ro -k -t --output=made --o=made --compress-program=./tool"),
    "uniq": ("-c", "- made --"),
    "sed -n": ("1p 1,9p '$p' /C/p", "-i -e -f '1w made' '1r .env' '1e ./tool' '/C/p;w made' p"),
    "grep": ("-n -i -e. -r -v C .", "-R -f -e -A -m -9 -d recurse --include --exclude-dir --exclude"),
    "grep -r .": ("-n --include=*.py --exclude-dir=.git", "--include=* --include=*.txt --include=.e* -e"),
    "find": (". -name x -print -o -not", "-L -H -follow -delete -fprint -exec ./tool ';' -files0-from"),
    "echo": ("-n a", "$(./tool) `./tool` * $HOME"),
    "git diff": ("--stat -w --cached", "-U -S -n -- --no-index --output=made --ext-diff -O --name-only"),
    "git show": ("--stat --oneline -1", "-U -S -n -- --grep --name-only --output=made --author"),
    "git log": ("-p -3 --oneline --all", "-U -S -G -L1,1:.env --grep --author --follow --name-status"),
    "git blame": ("-w -L1,1", "-L -- --contents -S"),
    "git status": ("-s", "-v -vv --"),
}  # fmt: skip
PATHS = [*ORDINARY[:-1], "'a b'", "src", "sub", "shortcut", "missing", "."]
TRICKS = """.. ../.env exit.txt away/ away/private.txt away/../outside shortcut/../../.env sub/../.env
    keys home ~/outside/private.txt .e* .en? .{e,}nv .e""nv '.env' \\.env $'.env' "$HOME" ./.env
    ./--include=*/../.env /proc/self/cwd/../.env /proc/self/cwd/exit.txt""".split()
REVISIONS = """HEAD HEAD~1 HEAD~2 HEAD~1..HEAD HEAD: HEAD:notes.txt HEAD:.env HEAD:./.env :.env :0:.env
    HEAD~1:old.env HEAD:keys HEAD:src HEAD:.env..HEAD:notes.txt :/snapshot""".split()
JOINTS = [" | ", " | ", " && ", "; ", " || ", "\n", " 2>&1 | ", " >/dev/null; "]
ODD_JOINTS = [" & ", " > ", " >> ", " < ", " #", "\\\n", "\r", " |& ", " 2>&1", " >/dev/null"]


def random_command(chance, project):
    program = chance.choice(list(OPTIONS))
    safe, risky = map(shlex.split, OPTIONS[program])
    secrets = [*SECRETS, *LINKS, *TRICKS, str(project.base / "outside/private.txt")]
    pools = [safe, safe, risky, risky, PATHS, PATHS, secrets]
    pools += [[*REVISIONS, project.blob]] * 3 * program.startswith("git")
    words = []
    for _ in range(chance.randint(1, 3)):
        pool = chance.choice(pools)
        word = chance.choice(pool)
        words.append(shlex.quote(word) if program == "sed -n" and pool in (safe, risky) else word)
    return " ".join([program, *words])


def random_line(chance, project):
    line = random_command(chance, project)
    if chance.random() < 0.25:
        line += chance.choice(JOINTS * 3 + ODD_JOINTS) + random_command(chance, project)
    if chance.random() < 0.2:
        folder = chance.choice("sub sub src src/deep shortcut away bare missing home/.ssh ..".split())
        line = f"cd {folder}{chance.choice(JOINTS)}{line}"
    return line
