"""`python -m alcoll`, the same as the `alcoll` command."""

import sys

from alcoll._cli import main

if __name__ == "__main__":
    sys.exit(main())
