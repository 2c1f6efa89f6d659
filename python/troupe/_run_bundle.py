"""The program of a job that Python has started for itself: python -m troupe._run_bundle FOLDER"""

import gc
import io
import sys
import traceback
from pathlib import Path

from . import _bundle, _engine, _torch_settings
from ._loop import serialization
from ._loop.launch import Launch
from ._loop.shutdown import Shutdown

TRACEBACK_LIMIT = 3000  # characters, so that the job's error holds its end


def with_traceback(problem: BaseException) -> str:
    frames = "".join(traceback.format_tb(problem.__traceback__))[-TRACEBACK_LIMIT:]
    summary = f"{type(problem).__name__}: {problem}"
    return f"{summary}\nTraceback (most recent call last):\n{frames}{summary}"


def main(folder: Path) -> None:
    """The call is given the job, and returns its result on the main worker alone."""
    about = _bundle.read_about(folder)
    _torch_settings.adopt(about["torch"])  # first, since exact mode wins over them
    shutdown = Shutdown(Launch({}, None, None, about["accepted"]))
    shutdown.describe = with_traceback
    serialization.allow_code_by_value()
    call = _bundle.load(folder)
    gc.freeze()  # a full collection of what has been imported would stall every worker

    if (result := call(shutdown)) is not None:
        _bundle.dump(result, packed := io.BytesIO())
        _engine.send_file(_bundle.RESULT, packed.getbuffer(), False)
    gc.unfreeze()  # or extension modules would report leaks


if __name__ == "__main__":
    main(Path(sys.argv[1]))
