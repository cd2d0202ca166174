"""What a folder holds, to compare before and after, and the copies that /undo points to."""

import os
import re
import stat
from pathlib import Path


def tree(folder):
    """Each file's mode and bytes, and each link's target, by name. Git's folder and the program's are left out."""
    found = {}
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name not in (".git", ".codehamr")]
        for path in (Path(parent, name) for name in [*folders, *files] if name != ".git"):
            mode, name = path.lstat().st_mode, path.relative_to(folder).as_posix()
            if stat.S_ISLNK(mode):
                found[name] = ("link", os.fsencode(os.readlink(path)))
            elif stat.S_ISREG(mode):
                found[name] = (oct(stat.S_IMODE(mode)), path.read_bytes())
    return found


def contents(folder):
    """As a set of names with their bytes."""
    return {(name, data) for name, (_, data) in tree(folder).items()}


def kept(shown):
    """The contents of every folder that this output names as holding copies."""
    return set().union(*(contents(Path(folder)) for folder in re.findall(r"(?m) kept .*? in (/.+)$", shown)))
