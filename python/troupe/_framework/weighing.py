"""Weighs a step's passes, so that their gradient is that of one process with all their batches.

A pass cannot know the other batches' counts, so it guesses: it weighs its whole loss as its main term. That
is right unless the terms are means over different things, such as tokens and sentences. The vote carries
every term's count. If the guess was wrong, the passes are made again, with a factor for each term.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .._loop.passes import Options, Outcome
from ..notices import say_once
from .counts import Counts
from .loop import FrameworkLoop
from .loss_terms import Divisor, Kind, Term, main_divisor, shares_of, terms_of

MOST_TERMS = 16  # any more follow the main one
GUESSED, COUNTED_ONLY, INFORMED = 1, 2, 3  # how a pass was made

Backward = Callable[[torch.Tensor], None]


class Guess(NamedTuple):
    """What a pass tells the others."""

    how: int
    samples: int
    weight: float
    divisors: list[Divisor]
    factors: list[float]

    def as_numbers(self) -> list[float]:
        terms = [(*divisor, factor) for divisor, factor in zip(self.divisors, self.factors, strict=True)]
        return [self.how, self.samples, self.weight, *(each for term in terms for each in term)]

    @staticmethod
    def of_numbers(numbers: Sequence[float]) -> "Guess":
        how, samples, weight, *rest = numbers
        terms = [rest[first : first + 3] for first in range(0, len(rest), 3) if rest[first]]
        divisors = [Divisor(Kind(int(kind)), things) for kind, things, _ in terms]
        return Guess(int(how), int(samples), weight, divisors, [factor for *_, factor in terms])


def right_shares(guesses: dict[int, Guess], group_size: int) -> dict[int, list[float]]:
    """By pass and term. Each group of passes stands for one batch of the one process."""
    shares: dict[int, list[float]] = {index: [] for index in guesses}
    for group in {index // group_size for index in guesses}:
        members = [index for index in guesses if index // group_size == group]
        samples = [guesses[index].samples for index in members]
        for divisors in zip(*(guesses[index].divisors for index in members), strict=True):
            for index, share in zip(members, shares_of(divisors, samples), strict=True):
                shares[index].append(share)
    return shares


def corrected(guesses: dict[int, Guess], group_size: int) -> dict[int, Guess] | None:
    """None if they are right, or if the passes' losses differ in form and so cannot be compared."""
    total = sum(each.weight for each in guesses.values()) or 1
    if len({tuple(kind for kind, _ in each.divisors) for each in guesses.values()}) > 1:
        return None
    shares = right_shares(guesses, group_size)
    if all(
        math.isclose(factor * each.weight / total, share, rel_tol=1e-6, abs_tol=1e-7)
        for index, each in guesses.items()
        for factor, share in zip(each.factors, shares[index], strict=True)
    ):
        return None

    weights = {index: each.weight or max(shares[index]) * total for index, each in guesses.items()}
    total = sum(weights.values())
    return {
        index: guesses[index]._replace(
            weight=weight, factors=[each * total / weight for each in shares[index]]
        )
        if weight
        else guesses[index]
        for index, weight in weights.items()
    }


def scale_term(term: Term, factor: float) -> None:
    def scale(gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
        return tuple(each * factor if slot == term.slot else each for slot, each in enumerate(gradients))

    if factor != 1:
        term.parent.register_hook(scale)


class Weighing:
    def __init__(self, loop: FrameworkLoop) -> None:
        self._loop, self.counts = loop, Counts()
        self._was_wrong = False  # in the last step, so a first attempt at this one need only count
        self._known: dict[int, Guess] | None = None  # from that attempt
        self._passes = self._group_size = self._samples = 1

    def run(
        self, compute: Callable[[Any], Any], options: Options, samples: int, group_size: int | None = None
    ) -> Outcome:
        """The inner loop, whose `compute` calls `backward`. `samples` are those of all its batches."""
        assert self._loop.iteration.upcoming
        self._passes = len(options.loaded or self._loop.iteration.upcoming[0])
        self._known, self._samples, self._group_size = None, samples, group_size or self._passes
        if self._passes > 1 and options.generation is None:
            options = dataclasses.replace(options, numbers=3 + 3 * MOST_TERMS, accepts=self._accepts)

        def counted(batch: Any) -> Any:
            current = self._loop.passes.current
            assert current
            self.counts.begin_pass(current.checks if options.generation is None else None, self._passes == 1)
            return compute(batch)

        return self._loop.run_passes(counted, options)

    def _accepts(self, numbers: list[Sequence[float]]) -> bool:
        """Alike on every worker, even on one that came in for the second attempt."""
        guesses = {index: Guess.of_numbers(each) for index, each in enumerate(numbers) if each[0]}
        hows = {each.how for each in guesses.values()}
        if hows <= {INFORMED}:
            return True

        better = corrected(guesses, self._group_size)
        if better and self._was_wrong and self._loop.is_main:
            say_once("the loss's terms are means over different things, so forward runs twice to count them")
        self._known, self._was_wrong = better or guesses, better is not None
        return better is None and hows == {GUESSED}

    def _divisors(self, terms: list[Term], unknown: Divisor | None) -> list[Divisor]:
        """A term of unknown kind follows the main one. After a collective, a sum may cover other batches."""
        current = self._loop.passes.current
        assert current
        per_sample, main = Divisor(Kind.PER_SAMPLE, current.samples or 1), main_divisor(terms)
        others = {Kind.UNKNOWN: unknown or per_sample, Kind.SUM: per_sample}.get(main.kind, main)
        changes = {Kind.UNKNOWN: others} | ({Kind.SUM: per_sample} if current.round_weight else {})
        return [changes.get(each.divisor.kind, each.divisor) for each in terms]

    def backward(
        self,
        loss: torch.Tensor,
        run: Backward,
        scale: float | torch.Tensor = 1.0,
        root: Any = None,
        unknown: Divisor | None = None,
        share_of: Callable[[Divisor], float] | None = None,
    ) -> Divisor:
        """Returns that of the main term. `run` gets the loss, times `scale` and any factor.

        The terms are looked for below `root`, if that is given. A loss that shows none has the divisor
        `unknown`. With several groups, `share_of` guesses this pass's share of its own.
        """
        passes = self._loop.passes
        current = passes.current
        assert current
        samples, groups = current.samples or 1, -(-self._passes // self._group_size)
        terms = terms_of(root or loss.grad_fn, samples, self.counts)[:MOST_TERMS]
        divisors = self._divisors(terms, unknown)
        main = min(divisors, key=lambda each: each.kind)

        share_of = share_of or (lambda divisor: divisor.things / self._samples)
        of_sums = groups / share_of(Divisor(Kind.PER_SAMPLE, samples))
        factors = [of_sums if each.kind == Kind.SUM else groups for each in divisors]
        guess = used = Guess(
            GUESSED, samples, share_of(main) if current.samples != 0 else 0, divisors, factors
        )
        if self._known is not None:
            known = self._known.get(current.index, guess)
            guess, used = guess._replace(how=INFORMED), known if len(known.factors) == len(terms) else guess
        elif self._was_wrong and self._passes > 1 and not current.round_weight:
            guess = guess._replace(how=COUNTED_ONLY)
        current.numbers = current.numbers or guess.as_numbers()
        if guess.how == COUNTED_ONLY:
            return main

        factor = used.factors[divisors.index(main)]
        for term, each in zip(terms, used.factors, strict=True):
            scale_term(term, each / (factor or 1))
        loss = loss * (scale * (factor or 1)) if torch.is_tensor(scale) or scale * factor != 1 else loss
        if not factor:  # the main term is a mean over nothing, and its NaN must not reach the step's loss
            loss.data.zero_()
        passes.backward(loss, used.weight, run)
        return main
