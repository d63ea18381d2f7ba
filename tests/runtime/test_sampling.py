import pytest
import torch

from cosyexport.checkpoint.source import open_checkpoint
from cosyexport.runtime.talker.sampling import NOT_FINITE, Stops, sample

DRAWS = 1000


@pytest.fixture(scope="module")
def dims(tiny_folder):
    return open_checkpoint(tiny_folder).dims.talker


def shares(dims, probabilities, recent=(), stops=Stops.ALL, temperature=1.0):
    """How often each token is chosen, over evenly spread draws."""
    logits = torch.full((DRAWS, dims.head_size), -60.0)
    logits[:, list(probabilities)] = torch.tensor(list(probabilities.values())).log()
    draws = (torch.arange(DRAWS) + 0.5) / DRAWS
    settings = torch.column_stack([draws * 0 + stops, draws * 0 + temperature, draws, draws * 37 % 1])
    tokens = sample(logits, settings, torch.tensor([-1] * (10 - len(recent)) + [*recent]).expand(DRAWS, -1), dims)
    return {
        int(token): count / DRAWS
        for token, count in zip(*(v.tolist() for v in tokens.unique(return_counts=True)), strict=True)
    }


def test_the_nucleus_ends_with_the_token_that_reaches_top_p(dims):
    assert shares(dims, {5: 0.5, 9: 0.25, 2: 0.15, 7: 0.1}) == pytest.approx(
        {5: 5 / 9, 9: 2.5 / 9, 2: 1.5 / 9}, abs=2e-3
    )


def test_the_nucleus_holds_at_most_top_k(dims):
    assert set(shares(dims, {token: 1 - token / 1000 for token in range(100)})) == set(range(25))


def test_a_recent_choice_is_drawn_again_from_all_the_rest(dims):
    assert shares(dims, {5: 0.9, 9: 0.07, 2: 0.03}, recent=[5, 1]) == pytest.approx({9: 0.7, 2: 0.3}, abs=5e-3)


def test_a_certain_choice_can_be_banned_too(dims):
    assert 5 not in shares(dims, {5: 1e30}, recent=[5], stops=Stops.NONE)


def test_temperature_zero_is_argmax_without_the_repetition_rule(dims):
    assert shares(dims, {5: 0.4, 9: 0.35, 2: 0.25}, recent=[5], temperature=0.0) == {5: 1.0}


def test_temperature_sharpens(dims):
    assert shares(dims, {5: 0.6, 9: 0.4}, temperature=0.5) == pytest.approx({5: 9 / 13, 9: 4 / 13}, abs=2e-3)


@pytest.mark.parametrize(("stops", "chosen"), [(Stops.NONE, 3), (Stops.FILL, 6564), (Stops.ALL, 6700)])
def test_every_stop_id_is_masked(dims, stops, chosen):
    assert shares(dims, {6700: 1.0, 6561: 1e-2, 6564: 1e-4, 3: 1e-6}, stops=stops) == {chosen: 1.0}


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_logits_that_are_not_finite_give_no_token(dims, value):
    assert shares(dims, {6700: value, 3: 1.0}, stops=Stops.NONE) == {NOT_FINITE: 1.0}
