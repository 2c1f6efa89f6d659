"""The `troupe` command."""

import os
import signal
import sys

from ._command import program


def main() -> None:
    if "TROUPE_PYTHON" not in os.environ:  # so a node runs Python jobs in this environment
        os.environ["TROUPE_PYTHON"] = os.environ["TROUPE_DEFAULT_PYTHON"] = sys.executable
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores these, which children would inherit
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.execv(program(), ["troupe", *sys.argv[1:]])


if __name__ == "__main__":
    main()
