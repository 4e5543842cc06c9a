"""Finds the costs that best explain measured times."""

import itertools
from collections.abc import Sequence

import numpy


def regress(
    rows: Sequence[Sequence[float]], seconds: Sequence[float], explained: Sequence[float] = (0,)
) -> list[float]:
    """The coefficients with the least relative error. Noise must not make one negative."""
    times = numpy.array(seconds)
    terms, wanted = numpy.array(rows) / times[:, None], 1 - numpy.array(explained) / times
    candidates = []
    for is_used in itertools.product([True, False], repeat=terms.shape[1]):
        coefficients, used = numpy.zeros(terms.shape[1]), list(is_used)
        coefficients[used] = numpy.linalg.lstsq(terms[:, used], wanted, rcond=None)[0]
        if (coefficients >= 0).all():
            candidates.append(coefficients)
            if all(is_used):  # fewer terms cannot explain more
                break
    best = min(candidates, key=lambda c: float(numpy.linalg.norm(terms @ c - wanted)))
    return [float(coefficient) for coefficient in best]
