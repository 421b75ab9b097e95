"""The sample of a test's cases that CI runs."""

import itertools

from helpers.sampling import covering_sample


def test_a_sample_is_small_and_has_every_value_of_every_argument():
    axes = {"kind": "abcd", "options": [{}, {"x": 1}], "size": [1, 2, 3]}
    cases = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    sample = [cases[index] for index in covering_sample(cases)]
    assert len(sample) == 4
    for name, values in axes.items():
        assert all(value in [case[name] for case in sample] for value in values)
