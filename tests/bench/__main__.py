import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])  # tests/ holds both this package and the scripted server
    from bench.cli import main

    sys.exit(main())
