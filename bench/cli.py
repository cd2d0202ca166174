"""Options, and the order of a run: install, leave the network, measure."""

import argparse
import sys
import tempfile
from pathlib import Path

from . import Failure, compare, install, live, processes, report, wide

USAGE = f"""bench [ROW ...]             beside pi and Codex: {" ".join(compare.ROWS)}
       bench wide [ROW ...]        codehamr alone: {" ".join(wide.ROWS)}
       bench live URL MODEL [ROW]  on a running llama-server: {" ".join(live.ROWS)}
                                   note and alternation run only by name: each needs its file in bench/templates"""
EPILOG = "The exit status is 1 if a target is missed or a measurement fails. Peers need npm and micromamba to install."


def size_range(text):
    low, _, high = text.partition("-")
    if not 0 < int(low) <= int(high or low):
        raise ValueError(text)
    return int(low), int(high or low)


def parse():
    parser = argparse.ArgumentParser(prog="bench", usage=USAGE, epilog=EPILOG)
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--form", default="script", help=f"comma-separated, of {', '.join(install.FORMS)} (script)")
    parser.add_argument("--no-peers", action="store_true", help="measure codehamr only")
    parser.add_argument("--seed", type=int, default=1, help="for the text and sizes of outputs (1)")
    parser.add_argument(
        "--size", type=size_range, metavar="N[-M]", help="characters in each prefill output (as in real runs)"
    )
    parser.add_argument("--module", type=Path, metavar="PATH", help="another codehamr.py to measure beside this one")
    parser.add_argument("--repeats", type=int, metavar="N", help="samples behind each median (3 to 11, by row)")
    options = parser.parse_intermixed_args()
    words = options.words
    options.suite = {"wide": wide, "live": live}[words.pop(0)] if words[:1] in (["wide"], ["live"]) else compare
    if options.suite is live:
        if len(words) < 2:
            parser.error("live needs a URL and a model")
        options.url, options.model, *words = words
    options.rows = words or list(live.ANY_TEMPLATE if options.suite is live else options.suite.ROWS)
    options.forms = list(dict.fromkeys(options.form.split(",")))
    if options.module and not set(options.forms) & set(install.FROM_SOURCE):
        parser.error(f"--module needs one of the forms {' and '.join(install.FROM_SOURCE)}")
    for given, known in ((options.rows, options.suite.ROWS), (options.forms, install.FORMS)):
        if unknown := [word for word in given if word not in known]:
            parser.error(f"{unknown[0]!r} is not one of {', '.join(known)}")
    if options.repeats is not None and options.repeats < 1:
        parser.error("--repeats must be at least 1")
    options.samples = options.repeats or 3
    return options


def isolate(required):
    try:
        processes.leave_network()
    except OSError as error:
        if required:
            raise Failure(f"peers run only in a network namespace ({error}); try --no-peers") from error
        report.progress(f"running without a network namespace ({error})")


def run(options, scratch):
    forms = [install.form(name, scratch) for name in options.forms]
    kinds = [kind for kind in options.forms if options.module and kind in install.FROM_SOURCE]
    copies = [install.form(kind, scratch, options.module) for kind in kinds]
    switchable = install.switchable(scratch) if "undo" in options.rows else None
    peers = install.peers() if options.suite is compare and not options.no_peers else []
    if options.suite is not live:
        isolate(required=bool(peers))
    processes.adopt_orphans()
    print(report.machine())
    if peers:
        print(f"pi {install.PI} on Node {install.NODE}, Codex CLI {install.CODEX}.")
    if options.suite is compare:
        sizes = (
            " to ".join(map(report.show, sorted(set(options.size)))) + " characters" if options.size else "real sizes"
        )
        print(f"Seed {options.seed}, outputs of {sizes}.")
        return compare.main(options, forms, copies + peers)
    if options.suite is wide:
        return wide.main(options, forms + copies, switchable)
    holds = [live.main(options, program) for program in forms + copies]
    return all(holds[: len(forms)])


def main():
    options = parse()
    try:
        if sys.platform != "linux":
            raise Failure("the benchmark needs Linux")
        with tempfile.TemporaryDirectory(prefix="bench-forms-") as scratch:
            return 0 if run(options, Path(scratch)) else 1
    except Failure as failure:
        report.progress(failure)
        return 1
    except KeyboardInterrupt:
        return 130
