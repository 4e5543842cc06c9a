"""Reads the dashboard as an operator does, in front of either engine."""

import re

import pytest

FIRST_ROW = "#requests tbody tr:first-child"


def find(page, wanted, outcome):
    """Search, and wait for the first row to show this outcome. Returns that row's id."""
    page.type("#search", wanted)
    page.wait_for(f"{FIRST_ROW} .pill", outcome)
    return page.each(f"{FIRST_ROW} .id")[0]


def stages(page):
    """The first row's milliseconds by stage, which must add up to the total beside them."""
    *shown, total = page.each(f"{FIRST_ROW} :is(.stages span, .grow + td)")
    found = [(name, _ms(time)) for name, time in (re.split(r" (?=\d)", text) for text in shown)]
    assert sum(ms for _, ms in found) == pytest.approx(_ms(total), rel=0.011)  # of three digits
    return dict(found)


def _ms(time):
    number, unit = time.replace(",", "").split()
    return float(number) * {"ms": 1, "s": 1000}[unit]
