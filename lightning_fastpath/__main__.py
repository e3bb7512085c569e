import sys

from lightning_fastpath.cli import main

if __name__ == "__main__":
    sys.exit(main())
