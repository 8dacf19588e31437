"""Each solver converges at its order, on problems whose solutions are known."""

import math

import diffusers
import numpy as np
import pytest
import torch
from scipy.integrate import quad

from tests.support.samplers import er_scale
from warmkiln_service.pipeline.schedulers import Sampling, new_scheduler
from warmkiln_service.pipeline.schedulers.names import NAMES, SAMPLERS
from warmkiln_service.pipeline.schedulers.solvers import SOLVERS

START, END, SPREAD = 0.8, 0.2, 0.5
BOTH_KINDS = pytest.mark.parametrize("is_flow", [True, False], ids=["flow", "diffusion"])


def solve(sampler, steps, is_flow, sample, denoise, noise):
    kind = SOLVERS[sampler]
    calls = kind.calls(np.geomspace(START, END, steps + 1).tolist(), is_flow)
    solver = kind([*calls, 0.0], is_flow, noise)
    for at, sigma in enumerate(calls[:-1]):
        sample = solver.advance(at, sample, denoise(sample, sigma))
    return sample


def order_of(error, steps):
    return math.log2(error(steps) / error(2 * steps))


@BOTH_KINDS
@pytest.mark.parametrize(
    ("sampler", "order"),
    {
        **dict.fromkeys(("euler", "ddim", "euler_a", "dpmpp_sde"), 1),
        **dict.fromkeys(("dpmpp_2m_sde", "dpmpp_3m_sde", "er_sde"), 1),
        **dict.fromkeys(("heun", "dpmpp_2m", "res_multistep", "unipc"), 2),
    }.items(),
)
def test_gaussian_pictures_come_out_with_their_spread(sampler, order, is_flow):
    """Each step is linear in the noise, so an axis for each draw gives the exact variance."""

    def alpha(sigma):
        return 1 - sigma if is_flow else 1

    def spread(sigma):
        return math.hypot(alpha(sigma) * SPREAD, sigma)

    def denoise(sample, sigma):
        return alpha(sigma) * (SPREAD / spread(sigma)) ** 2 * sample

    def error(steps):
        axes = iter(torch.eye(2 * steps + 1, dtype=torch.float64)[:, None])
        first = spread(START) * next(axes)
        last = solve(sampler, steps, is_flow, first, denoise, lambda like: next(axes))
        return abs(float(last.norm()) - spread(END))

    assert error(64) < 0.02 * spread(END)
    assert order_of(error, 32) > order - 0.25


@BOTH_KINDS
@pytest.mark.parametrize("sampler", ["dpmpp_2m_sde", "dpmpp_3m_sde", "dpmpp_sde", "er_sde"])
def test_the_mean_of_a_stochastic_one_converges_at_the_second_order(sampler, is_flow):
    """The picture depends only on the time, so the solution is one integral."""
    scale = er_scale if sampler == "er_sde" else np.square

    def ratio(sigma):
        return sigma / (1 - sigma) if is_flow else sigma

    def picture(at):
        return math.sin(math.log(at))

    def weighted(at):
        return picture(at) * (1 / scale(at - 1e-6) - 1 / scale(at + 1e-6)) / 2e-6

    exact = scale(ratio(END)) * quad(weighted, ratio(END), ratio(START))[0] * END / ratio(END)

    def error(steps):
        zero = torch.zeros(1, 1, dtype=torch.float64)
        mean = solve(
            sampler,
            steps,
            is_flow,
            zero,
            lambda x, sigma: zero + picture(ratio(sigma)),
            torch.zeros_like,
        )
        return abs(float(mean) - exact)

    assert order_of(error, 16) > 1.7


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in SAMPLERS)) for n in NAMES]
)
def test_the_limits_of_steps_and_shift_give_finite_samples(name):
    own = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, shift_terminal=0.02)
    for steps, shift in [(1, 3), (2, 0.01), (2, 100), (3, None), (150, 0.01), (150, 100)]:
        made = new_scheduler(Sampling(name, "", shift), own, [torch.Generator().manual_seed(0)])
        made.set_timesteps(steps, mu=1.0)
        sample = torch.ones(1, 4)
        for timestep in made.timesteps:
            sample = made.step(sample.tanh(), timestep, sample).prev_sample
        assert sample.abs().max() < 100, (steps, shift)
