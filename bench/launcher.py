"""Usage: launcher.py FOLDER [ARGUMENT ...]. Runs the codehamr.py in FOLDER; with BENCH_UNDO=off it keeps no file."""

import os
import sys

if __name__ == "__main__":
    sys.path[0] = sys.argv.pop(1)
    import codehamr

    if not hasattr(getattr(codehamr, "Store", None), "keep"):
        sys.exit("this codehamr has no Store.keep, so its undo cannot be switched off")
    if os.environ.get("BENCH_UNDO") == "off":
        codehamr.Store.keep = lambda self, *args, **kwargs: None
    codehamr.main()
