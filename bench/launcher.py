"""Usage: launcher.py FOLDER [ARGUMENT ...]. Runs the codehamr.py in FOLDER; with BENCH_UNDO=off it stores nothing."""

import os
import sys

if __name__ == "__main__":
    sys.path[0] = sys.argv.pop(1)
    import codehamr

    if not hasattr(getattr(codehamr, "Store", None), "keep"):
        sys.exit("this codehamr has no Store.keep, so its undo cannot be switched off")
    if os.environ.get("BENCH_UNDO") == "off":
        for method in ("keep", "save", "log", "prune"):
            setattr(codehamr.Store, method, lambda *_: None)
        codehamr.Watcher.frozen = lambda _: b""
        codehamr.History.branch = lambda _: None
    codehamr.main()
