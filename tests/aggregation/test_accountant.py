import builtins
import logging
import math

import numpy as np
import pytest

from fedloom.aggregation.privacy.accountant import Exposure, _opacus, _renyi, epsilon, least_multiplier


def opacus_epsilon(exposure, multiplier):
    _opacus()  # Before any other import of Opacus, which would set up logging.
    from opacus.accountants import PRVAccountant

    accountant = PRVAccountant()
    accountant.history = [(multiplier, *exposure)]
    return accountant.get_epsilon(1e-5)


def test_without_sampling_it_is_exact():
    assert epsilon([Exposure(1, 1)], 1.0, 1e-5) == pytest.approx(4.3772, abs=5e-5)
    assert epsilon([Exposure(1, 1)], 0.5, 1e-5) == pytest.approx(9.997, abs=5e-4)
    assert epsilon([Exposure(1, 9)], 3.0, 1e-5) == epsilon([Exposure(1, 1)], 1.0, 1e-5)


@pytest.mark.parametrize("multiplier", [0.1, 0.7, 20])
def test_without_sampling_it_agrees_with_opacus(multiplier):
    wanted = _opacus().gdp.eps_from_mu(mu=2 / multiplier, delta=1e-6)
    assert wanted <= epsilon([Exposure(1, 4)], multiplier, 1e-6) <= wanted + 2e-6


def test_with_sampling_it_is_just_above_the_exact_figure():
    assert 7.0466 <= epsilon([Exposure(0.1, 100)], 1.0, 1e-5) <= 7.09


@pytest.mark.parametrize(("exposure", "published"), [(Exposure(1, 1), 4.7285), (Exposure(0.1, 100), 7.9039)])
def test_the_renyi_bound_that_it_falls_back_on(exposure, published):
    """It tries fewer orders than the published figures did, so it is a little higher."""
    assert published <= _renyi(exposure, 1.0, 1e-5) <= published * 1.02


@pytest.mark.filterwarnings("ignore:Optimal order")
@pytest.mark.parametrize(("rate", "steps", "multiplier"), [(0.5, 1, 0.6), (0.02, 257, 0.8), (0.3, 33, 6.0)])
def test_it_agrees_with_opacuss_own_accountant(rate, steps, multiplier):
    estimate = opacus_epsilon(Exposure(rate, steps), multiplier) - 0.01  # Its allowance for error.
    assert estimate - 1e-3 <= epsilon([Exposure(rate, steps)], multiplier, 1e-5) <= estimate * 1.02


def test_it_rises_with_every_step():
    spent = [epsilon([Exposure(0.1, steps)], 1.0, 1e-5) for steps in range(70)]
    assert spent[0] == 0
    assert (np.diff(spent) > 0).all()


@pytest.mark.parametrize(
    ("rate", "steps", "multiplier", "delta"),
    [(0.1, 3, 1e-3, 1e-5), (1, 1, 1e-6, 1e-5), (0.1, 100, 1e5, 1e-5), (1e-6, 5, 1, 1e-5), (0.1, 100, 1, 1e-30)],
)
def test_extremes_give_a_bound_and_no_error(rate, steps, multiplier, delta):
    assert 0 < epsilon([Exposure(rate, steps)], multiplier, delta) < math.inf


EXPOSURES = [Exposure(0.5, 4), Exposure(0.2, 40), Exposure(0.1, 40), Exposure(0.05, 50), Exposure(0.9, 0)]


def test_of_several_clients_it_gives_the_largest():
    assert epsilon(EXPOSURES, 1.5, 1e-5) == max(epsilon([each], 1.5, 1e-5) for each in EXPOSURES)


@pytest.mark.parametrize("exposures", [EXPOSURES, [Exposure(1, 1), Exposure(0.1, 101)]])
def test_the_noise_for_a_target_is_enough_and_no_more(exposures):
    multiplier = least_multiplier(exposures, 2.0, 1e-5)
    assert epsilon(exposures, multiplier, 1e-5) <= 2 < epsilon(exposures, multiplier * 0.998, 1e-5)


def test_importing_opacus_leaves_logging_alone(monkeypatch):
    def as_opacus_does(name, *arguments, real=builtins.__import__):
        logging.basicConfig()
        return real(name, *arguments)

    _opacus()
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", handlers := [])
        patch.setattr(builtins, "__import__", as_opacus_does)
        _opacus.__wrapped__()
    assert handlers == []
