"""Chooses which cases of a test marked `sampled` run in CI."""

import random


def covering_sample(cases):
    """Return the indices of a few `cases` (dicts of arguments) in which every value of every argument occurs."""
    values = [{(name, repr(value)) for name, value in case.items()} for case in cases]
    order = random.Random(0).sample(range(len(cases)), len(cases))
    missing, chosen = set().union(*values), set()
    while missing:
        best = max(order, key=lambda index: len(values[index] & missing))
        chosen.add(best)
        missing -= values[best]
    return chosen
