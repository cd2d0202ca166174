"""Usage: glibc_floor.py BINARY VERSION. Fails if the binary, or a library packed in it, needs a later glibc."""

import re
import sys
from pathlib import Path

from PyInstaller.archive.readers import CArchiveReader


def numbers(version):
    return tuple(map(int, version.split(".")))


def main(binary, allowed):
    archive = CArchiveReader(binary)
    files = {name: archive.extract(name) for name, entry in archive.toc.items() if entry[-1] == "b"}
    files["the launcher"] = Path(binary).read_bytes()
    # A library names each symbol version it needs in its string table.
    needs = [
        (version.decode(), name)
        for name, content in files.items()
        for version in re.findall(rb"\0GLIBC_(\d+(?:\.\d+)+)(?=\0)", content)
    ]
    version, name = max(needs, key=lambda need: numbers(need[0]))
    print(f"{len(files)} files; the latest glibc needed is {version}, by {name}")
    sys.exit(numbers(version) > numbers(allowed))


if __name__ == "__main__":
    main(*sys.argv[1:])
