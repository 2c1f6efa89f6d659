"""What a user should know of how their program is run."""

import functools
import sys


@functools.cache
def say_once(message: str) -> None:
    print(f"troupe: {message}", file=sys.stderr)
