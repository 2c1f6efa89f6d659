"""Checks a call's arguments in its caller, where the mistake is."""

import inspect
import math
from collections.abc import Callable
from typing import Any

from ..errors import Refused

POSITIONAL = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD


class Signature:
    """Only the parameters' names and kinds, so it is cheap to pickle. `is_bound` drops the first."""

    def __init__(self, function: Callable[..., Any], is_bound: bool = False) -> None:
        try:
            found = list(inspect.signature(function, follow_wrapped=False).parameters.values())
        except (NameError, TypeError, ValueError):  # the first from an annotation, in Python 3.14
            found = list(inspect.signature(lambda *positional, **keywords: None).parameters.values())
        if is_bound and found and found[0].kind in POSITIONAL:
            del found[0]

        self._signature = inspect.Signature(
            [
                inspect.Parameter(
                    each.name, each.kind, default=each.empty if each.default is each.empty else None
                )
                for each in found
            ]
        )
        required = [each for each in found if each.default is each.empty]
        needs_keywords = any(each.kind is each.KEYWORD_ONLY for each in required)
        takes_any = any(each.kind is each.VAR_POSITIONAL for each in found)
        self.least = math.inf if needs_keywords else sum(each.kind in POSITIONAL for each in required)
        self.most = math.inf if takes_any else sum(each.kind in POSITIONAL for each in found)

    def check(self, name: str, positional: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if keywords or not self.least <= len(positional) <= self.most:
            try:
                self._signature.bind(*positional, **keywords)
            except TypeError as problem:
                raise Refused(f"{name}(): {problem}") from None
