"""How fast a command runs through a program's shell tool, against plain `bash -c`."""

import subprocess
import time

from . import Failure
from .model import last_output
from .workspace import DONE

LOOPS = {
    "builtins": "n=0; for ((i = 0; i < 200000; i++)); do n=$((n + i)); done; echo total $n",
    "processes": "n=0; for ((i = 0; i < 1000; i++)); do /bin/true; n=$((n + i)); done; echo total $n",
}


def plain(space, loop):
    started = time.perf_counter()
    printed = subprocess.check_output(["bash", "-c", loop], cwd=space.project, env=space.env, text=True)
    return time.perf_counter() - started, printed.strip()


def measure(space, _):
    """The tool's time is from the call to the next request, so it holds all that the program does around a command."""
    figures = {}
    for name, loop in LOOPS.items():
        seconds, printed = plain(space, loop)
        space.run(space.program.shell(loop), DONE, timeout=300)
        if printed not in last_output(space.server.last_request):
            raise Failure(f"{space.program.name} did not run the loop of {name} to its end")
        figures[name] = space.server.gaps()[0] / seconds
        figures[f"plain {name}"] = 1000 * seconds
    return figures
