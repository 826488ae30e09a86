"""`python app.py [PATH]` is `stagescope view [PATH]`."""

import sys

from workbench.cli.main import program

if __name__ == "__main__":
    sys.exit(program(["view", *sys.argv[1:]]))
