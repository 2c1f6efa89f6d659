"""What the package raises."""

import difflib
import re
from collections.abc import Iterable


class Error(RuntimeError):
    """A request failed."""


class Refused(Error, ValueError, TypeError):
    """Something about the job is wrong or not supported. Nothing was trained."""


class GroupChanged(Refused):
    """A collective was made for other workers than the group now has. All raise it, and may try again."""


class JobFailed(Error):
    """The job failed or was cancelled. If a worker raised an exception, the message has its traceback."""

    @property
    def rank(self) -> int | None:
        """Of the worker that failed first, if the failure was one worker's."""
        found = re.search(r"\brank (\d+)", str(self).partition("\n")[0])
        return int(found[1]) if found else None


def suggest(typed: str, known: Iterable[str], likeness: float = 0.6) -> str:
    """The end of a message, if there is a near spelling."""
    nearest = difflib.get_close_matches(typed, list(known), 1, likeness)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""
