import sys
from pathlib import Path

if __name__ == "__main__":
    root = Path(__file__).resolve().parents[1]
    sys.path[:1] = [str(root), str(root / "tests" / "support")]  # this package, and the scripted server
    from bench.cli import main

    sys.exit(main())
