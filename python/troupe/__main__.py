"""The `troupe` command."""

import os
import signal
import sys

from ._command import program


def main() -> None:
    os.environ.setdefault("TROUPE_PYTHON", sys.executable)  # so a node runs Python jobs in this environment
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores these, which children would inherit
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.execv(program(), ["troupe", *sys.argv[1:]])


if __name__ == "__main__":
    main()
