"""Chooses the cases of a parametrized test that run by default. `./dev test --all` runs every case."""

from itertools import combinations


def covering_subset(cases: list[dict[str, object]], pairs: bool = False) -> list[int]:
    """The indices of a few cases among which every value of every axis appears. With `pairs`, so does
    every pair of values that some case has. The same cases always give the same subset."""
    values = [{(name, repr(value)) for name, value in case.items()} for case in cases]
    value_pairs = [set(combinations(sorted(each), 2)) for each in values]
    missing_values, missing_pairs = set().union(*values), set().union(*value_pairs)

    def gain(index: int) -> tuple[int, int, int]:
        """Among equals, prefers the values that were chosen least often, so that they take turns."""
        repeats = sum(len(values[index] & values[other]) for other in chosen)
        return len(values[index] & missing_values), len(value_pairs[index] & missing_pairs), -repeats

    chosen: list[int] = []
    while missing_values or (pairs and missing_pairs):
        best = max(range(len(cases)), key=gain)
        chosen.append(best)
        missing_values -= values[best]
        missing_pairs -= value_pairs[best]
    return sorted(chosen)
