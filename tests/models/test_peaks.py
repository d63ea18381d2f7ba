import math

import pytest
import torch
from torch import nn

from cosyexport.models.peaks import Peaks


@pytest.fixture
def doubling():
    layer = nn.Linear(1, 1, bias=False)
    nn.init.constant_(layer.weight, 2)
    return layer


def test_a_peak_is_the_largest_of_all_calls_in_all_measurements(doubling):
    peaks = Peaks()
    for values in (1.0, -5.0, 2.0), (3.0,), ():
        with peaks.measuring(doubling, "layer"):
            for value in values:
                doubling(torch.tensor([value]))
    assert peaks.values == {"layer:in": 5, "layer:out": 10}


@pytest.mark.parametrize("wrong", [math.nan, -math.inf])
def test_a_value_that_is_not_finite_is_an_infinite_peak_whatever_follows_it(doubling, wrong):
    peaks = Peaks()
    with peaks.measuring(doubling, "layer"):
        for value in 1.0, wrong, 2.0:
            doubling(torch.tensor([value]))
    assert peaks["layer:in"] == math.inf
