"""Random projects, and random work on them through the file tools and the shell. Only the seed decides."""

import os
import shlex
import shutil

from project import Project
from server import bash, edit, read, write
from trees import tree

KINDS = ("clean", "dirty", "gitless")
NAMES = ("a", "b", "c.py", "d.txt", "e f", "-g", "大", ".h", "i.bat")  # few, so that files and folders collide
MODES = (0o600, 0o640, 0o644, 0o664, 0o700, 0o755)


def random_text(rng):
    ending = rng.choice(["\n", "\n", "\r\n"])
    lines = [f"line {rng.getrandbits(40):010x}" for _ in range(rng.randint(1, 4))]
    return ending.join(lines) + rng.choice([ending, ending, ""])


def random_name(rng):
    return "/".join(rng.choice(NAMES) for _ in range(rng.choice([1, 1, 2, 2, 3])))


def is_free(folder, name):
    """Whether a file can be made here, without passing through a link."""
    path = folder / name
    in_the_way = any(parent.is_symlink() or parent.is_file() for parent in path.parents)
    return not os.path.lexists(path) and not in_the_way


def free_name(rng, folder):
    name = random_name(rng)
    return name if is_free(folder, name) else f"n{rng.getrandbits(32):x}"


def scatter(rng, project, count):
    for _ in range(count):
        name = free_name(rng, project.dir)
        data = rng.choice([random_text(rng).encode()] * 3 + [b"", b"\0" + rng.randbytes(50), b"caf\xe9\n"])
        if name.endswith(".bat"):  # one kind of line ending, as git would check it out
            data = random_text(rng).replace("\r", "").replace("\n", "\r\n")
        path = project.put(name, data)
        path.chmod(rng.choice(MODES))
        if rng.random() < 0.15:
            path.unlink()
            path.symlink_to(rng.choice(NAMES))


def random_project(rng, base, server, kind):
    project = Project(base, server, git=kind != "gitless")
    scatter(rng, project, 10)
    if kind != "gitless":
        project.put(".git/info/attributes", "*.bat text eol=crlf\n")
        project.sh("git config core.safecrlf false")
        project.commit()
    if kind == "dirty":
        for name in rng.sample(sorted(tree(project.dir)), 4):
            (project.dir / name).unlink()
            if rng.random() < 0.8:
                project.put(name, random_text(rng))
            if rng.random() < 0.3:
                project.sh("git add -u")
        scatter(rng, project, 3)
    return project


def random_command(rng, project):
    """It may fail, as `mv` of a folder into itself does. It never leads out of the project."""
    files = sorted(tree(project.dir)) or ["a"]
    folders = sorted({name.rpartition("/")[0] for name in files} - {""}) or ["b"]
    names = (rng.choice(files), rng.choice(files), rng.choice(folders), free_name(rng, project.dir))
    file, other, folder, new = (shlex.quote(f"./{name}") for name in names)
    room = f"mkdir -p {shlex.quote('./' + os.path.dirname(names[3]))} &&"
    word = f"{rng.getrandbits(40):010x}"
    lines = [
        f"echo {word} >> {file}",
        f"echo {word} > {file}",
        f": > {file}",
        f"tr a-f b-g < {file} > {word} && cat {word} > {file}; rm {word}",  # the same size and inode
        f"{room} printf '\\0\\377{word}' > {new}",
        f"rm -f {file}",
        f"rm -rf {folder}",
        f"{room} mv {file} {new}",
        f"{room} mv {folder} {new}",
        f"mv -f {file} {other}",
        f"{room} cp -RP {folder} {new}",
        f"mv {file} {word} && mv {other} {file}; mv {word} {other}",
        f"rm -f {file} && mkdir -p {file}/sub && echo {word} > {file}/{rng.choice(['a', 'sub/a'])}",
        f"rm -rf {folder} && echo {word} > {folder}",
        f"mv {folder} {word} && mv {file} {folder}",
        f"mv {folder} {folder}{word} && ln -s {shlex.quote('./' + os.path.basename(names[2]) + word)} {folder}",
        f"[ -f {file} ] && chmod {rng.choice(MODES):o} {file}",
        f"rm -f {file} && ln -s ./{shlex.quote(rng.choice(NAMES))} {file}",
        f"{room} ln -s ./{shlex.quote(rng.choice(NAMES))} {new}",
        f"{room} ln {file} {new}",
    ]
    if (project.dir / ".git").exists():
        lines += ["git checkout -- .", "git reset -q --hard", "git clean -fdq", "git stash -uq", "git stash pop -q"]
        lines += [f"git add -A && git commit -qm {word}"]
    return rng.choice(lines)


def random_steps(rng, project, count):
    """A generator, so that each step suits the files as they are when the model is asked."""
    for _ in range(count):
        texts = [(name, data) for name, (_, data) in sorted(tree(project.dir).items()) if data.startswith(b"line ")]
        tool = rng.choice(["bash", "bash", "bash", "create", *["edit", "rewrite"] * bool(texts)])
        if tool == "bash":
            yield bash("; ".join(random_command(rng, project) for _ in range(rng.randint(1, 3))))
        elif tool == "create":
            yield write(free_name(rng, project.dir), random_text(rng))
        else:
            name, data = rng.choice(texts)
            if tool == "edit":
                yield edit(name, data[:15].decode(errors="replace"), random_text(rng))
            else:
                yield read(name)
                yield write(name, random_text(rng))


def discard(project):
    shutil.rmtree(project.base, ignore_errors=True)
