"""The time-varying Gaussian process in PB2's bandit."""

import numpy as np
import pytest

from tunery.numerics.bandit import TimeVaryingKernel, TimeVaryingPosterior, fit_kernel

KERNEL = TimeVaryingKernel(variance=1, length=0.3, forgetting=1, noise=1e-3)
INPUTS = np.random.default_rng(0).random((60, 3))
TIMES, XS = INPUTS[:, 0], INPUTS[:, 1]


def test_the_posterior_passes_through_its_data_and_forgets_them():
    posterior = TimeVaryingPosterior(KERNEL, INPUTS, np.sin(6 * XS))
    then, later = posterior.forecast(INPUTS), posterior.forecast(INPUTS + np.array([20, 0, 0]))
    assert then.mean == pytest.approx(np.sin(6 * XS), abs=0.02)
    assert then.variance.max() < 0.01
    assert later.mean == pytest.approx(0, abs=1e-3)
    assert later.variance == pytest.approx(1)


@pytest.mark.parametrize("axis", [0, 1])
def test_slopes_match_finite_differences(axis):
    posterior = TimeVaryingPosterior(KERNEL, INPUTS[:20], np.sin(6 * XS[:15]))
    here = posterior.forecast(INPUTS[20:])
    there = posterior.forecast(INPUTS[20:] + 1e-7 * np.eye(3)[axis + 1])
    assert (there.mean - here.mean) / 1e-7 == pytest.approx(here.mean_slope[:, axis], abs=1e-4)
    assert (there.variance - here.variance) / 1e-7 == pytest.approx(
        here.variance_slope[:, axis], abs=1e-4
    )


def test_inputs_without_outputs_only_lower_the_variance():
    before = TimeVaryingPosterior(KERNEL, INPUTS[:10], XS[:10]).forecast(INPUTS[10:])
    after = TimeVaryingPosterior(KERNEL, INPUTS, XS[:10]).forecast(INPUTS[10:])
    assert after.mean == pytest.approx(before.mean)
    assert (after.variance < before.variance / 10).all()


def test_the_kernel_fits_the_data():
    steady = fit_kernel(INPUTS, np.sin(6 * XS))
    noise = np.random.default_rng(1).normal(0, 0.5, len(XS))
    assert fit_kernel(INPUTS, np.sin(6 * XS + 6 * TIMES)).forgetting > 10 * steady.forgetting
    assert fit_kernel(INPUTS, np.sin(15 * XS)).length < steady.length / 1.5
    assert fit_kernel(INPUTS, np.sin(6 * XS) + noise).noise == pytest.approx(0.25, rel=0.5)
