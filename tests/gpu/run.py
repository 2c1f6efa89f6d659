#!/usr/bin/env python3
"""Checks and measures troupe on this machine's first GPU. pack.sh makes this the bundle's `run`."""

import sys
from pathlib import Path

from bundle.main import main

if __name__ == "__main__":
    sys.exit(main(Path(__file__).resolve().parent))
