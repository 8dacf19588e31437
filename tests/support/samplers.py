"""Samplers as their papers state them, and a scheduler that runs one in diffusers' pipelines.

Each yields a sample and its sigma for the denoiser, and gets back that sample, which inpainting may
have changed, and the denoised picture. `s` has no final 0, and `a` gives a sigma's alpha.
"""

from itertools import pairwise
from math import exp, hypot, log, sqrt

import diffusers
import numpy as np
import torch


def euler(s, a, noise):
    x, d = yield None, s[0]
    for now, to in pairwise(s):
        x, d = yield x + (to - now) * (x - d) / now, to
    yield d, 0


def euler_a(s, a, noise):
    x, d = yield None, s[0]
    for now, to in pairwise(s):
        down = to * to / now
        x = x + (down - now) * (x - d) / now
        up = sqrt(to**2 - (down * a(to) / a(down)) ** 2)
        x, d = yield a(to) / a(down) * x + up * noise(), to
    yield d, 0


def lcm(s, a, noise):
    _, d = yield None, s[0]
    for to in s[1:]:
        _, d = yield a(to) * d + to * noise(), to
    yield d, 0


def heun(s, a, noise):
    """Karras et al., algorithm 1."""
    x, d = yield None, s[0]
    for now, to in pairwise(s):
        slope = (x - d) / now
        guess, d = yield x + (to - now) * slope, to
        x, d = yield x + (to - now) * (slope + (guess - d) / to) / 2, to
    yield d, 0


def res_multistep(s, a, noise):
    """Zhang et al.'s second-order tableau, with the last step's picture as its second stage."""
    x, d = yield None, s[0]
    old = None
    for i in range(len(s) - 1):
        h = log(s[i] / s[i + 1])
        phi1 = (exp(-h) - 1) / -h
        phi2 = (phi1 - 1) / -h
        if i:
            c2 = log(s[i] / s[i - 1]) / h
            x = exp(-h) * x + h * ((phi1 - phi2 / c2) * d + phi2 / c2 * old)
        else:
            x = exp(-h) * x + h * phi1 * d
        old = d
        x, d = yield x, s[i + 1]
    yield d, 0


def _first_order_sde(x, d, now, to, a, z):
    h = log(a(to) / to) - log(a(now) / now)
    return to / now * exp(-h) * x + a(to) * (1 - exp(-2 * h)) * d + to * sqrt(1 - exp(-2 * h)) * z


def dpmpp_sde(s, a, noise):
    x, d = yield None, s[0]
    for now, to in pairwise(s):
        ratio = sqrt(now / a(now) * to / a(to))
        half = ratio if a(0.5) == 1 else ratio / (1 + ratio)
        first = noise()
        _, d = yield _first_order_sde(x, d, now, half, a, first), half
        whole = (sqrt(now - half) * first + sqrt(half - to) * noise()) / sqrt(now - to)
        x, d = yield _first_order_sde(x, d, now, to, a, whole), to
    yield d, 0


def er_scale(ratio):
    return ratio * (np.exp(ratio**0.3) + 10)


def er_sde(s, a, noise):
    """Cui et al.'s VP ER-SDE-Solver-3, with its integrals as sums of 200 terms."""
    x, d = yield None, s[0]
    lam, ds, slopes = [each / a(each) for each in s], [], []
    for i in range(len(s) - 1):
        ds.append(d)
        now, to, alpha = lam[i], lam[i + 1], a(s[i + 1])
        r, width = float(er_scale(to) / er_scale(now)), (now - to) / 200
        points = [to + k * width for k in range(200)]
        x = alpha / a(s[i]) * r * x + alpha * (1 - r) * d
        if i >= 1:
            slopes.append((ds[i] - ds[i - 1]) / (now - lam[i - 1]))
            integral = sum(width / er_scale(p) for p in points)
            x = x + alpha * float(to - now + integral * er_scale(to)) * slopes[-1]
        if i >= 2:
            second = (slopes[-1] - slopes[-2]) / ((now - lam[i - 2]) / 2)
            integral = sum(width * (p - now) / er_scale(p) for p in points)
            x = x + alpha * float((to - now) ** 2 / 2 + integral * er_scale(to)) * second
        x, d = yield x + alpha * sqrt(to**2 - (now * r) ** 2) * noise(), s[i + 1]
    yield d, 0


FORMULAS = {
    each.__name__: each for each in (euler, euler_a, lcm, heun, res_multistep, dpmpp_sde, er_sde)
} | {"ddim": euler}


class ThirdOrderSde(diffusers.DPMSolverMultistepScheduler):
    """With k-diffusion's formula for a step of the third order."""

    def multistep_dpm_solver_third_order_update(self, pictures, sample, noise):
        alpha, sigma = self._sigma_to_alpha_sigma_t(self.sigmas[self.step_index - 2 :][:4])
        h_2, h_1, h = (alpha / sigma).log().diff()
        m_2, m_1, m_0 = pictures[-3:]
        r_0, r_1 = h_1 / h, h_2 / h
        d_10, d_11 = (m_0 - m_1) / r_0, (m_1 - m_2) / r_1
        d_1, d_2 = d_10 + (d_10 - d_11) * r_0 / (r_0 + r_1), (d_10 - d_11) / (r_0 + r_1)
        phi_1 = -(-2 * h).expm1()
        phi_2 = 1 - phi_1 / (2 * h)
        phi_3 = phi_2 / (2 * h) - 0.5
        kept = sigma[3] / sigma[2] * (-h).exp() * sample + sigma[3] * phi_1.sqrt() * noise
        return kept + alpha[3] * (phi_1 * m_0 + phi_2 * d_1 - phi_3 * d_2)


_SDE = {"algorithm_type": "sde-dpmsolver++"}
IN_DIFFUSERS = {
    "unipc": (diffusers.UniPCMultistepScheduler, {}),
    "dpmpp_2m": (diffusers.DPMSolverMultistepScheduler, {}),
    "dpmpp_2m_sde": (diffusers.DPMSolverMultistepScheduler, _SDE),
    "dpmpp_3m_sde": (ThirdOrderSde, _SDE | {"solver_order": 3}),
}
NEEDS_ALPHA = "dpmpp_sde", "er_sde", *IN_DIFFUSERS


def shift(sigma, by):
    return by * sigma / (1 + (by - 1) * sigma)


def simple_flow(steps, by, sampler="euler"):
    sigmas = [shift(1 - int(i * 1000 / steps) / 1000, by) for i in range(steps)]
    return [shift(0.9999, by), *sigmas[1:]] if sampler in NEEDS_ALPHA else sigmas


def trained_sigmas(scheduler):
    return ((1 - scheduler.alphas_cumprod) / scheduler.alphas_cumprod).sqrt().tolist()


def simple_diffusion(steps, scheduler):
    return [trained_sigmas(scheduler)[999 - int(i * 1000 / steps)] for i in range(steps)]


class Formula:
    """Runs all of `sigmas`, whatever steps its pipeline asks for."""

    order = 1

    def __init__(self, sampler, sigmas, own, generator):
        self.config, self._generator = own.config, generator
        self._is_flow = isinstance(own, diffusers.FlowMatchEulerDiscreteScheduler)
        alpha = (lambda sigma: 1 - sigma) if self._is_flow else (lambda sigma: 1)
        rehearsal = FORMULAS[sampler](sigmas, alpha, lambda: 0)
        calls = [next(rehearsal)[1]]
        while calls[-1]:
            calls.append(rehearsal.send((0, 0))[1])
        self.timesteps = torch.tensor(calls[:-1]) * 1000
        if not self._is_flow:
            times = np.interp(np.log(calls[:-1]), np.log(trained_sigmas(own)), range(1000))
            self.timesteps = torch.tensor(times).float()
        self._run = FORMULAS[sampler](sigmas, alpha, self._noise)
        self._sigma = next(self._run)[1]
        self.init_noise_sigma = hypot(1, self._sigma)

    def _noise(self):
        return torch.randn(self._shape, generator=self._generator)

    def set_timesteps(self, num_inference_steps=None, device=None, sigmas=None, mu=None):
        pass

    def set_begin_index(self, index):
        assert index == 0

    def scale_noise(self, picture, timestep, noise):
        return (1 - self._sigma) * picture + self._sigma * noise

    def add_noise(self, picture, noise, timestep):
        return picture + self._sigma * noise

    def scale_model_input(self, x, timestep):
        return x / hypot(1, self._sigma)

    def step(self, output, timestep, x, return_dict=False):
        self._shape, size = x.shape, hypot(1, self._sigma)
        denoised = x - self._sigma * output
        if self.config.get("prediction_type") == "v_prediction":
            denoised = (x / size - self._sigma * output) / size
        x, self._sigma = self._run.send((x, denoised))
        return (x,)


def on_sigmas(sampler, sigmas):
    """For a zoo's `make_scheduler`. diffusers' own class serves where it has the sampler."""
    if sampler in FORMULAS:
        return lambda own, generator: Formula(sampler, sigmas, own, generator)
    kind, settings = IN_DIFFUSERS[sampler]

    def make(own, generator):
        timesteps = Formula("euler", sigmas, own, None).timesteps
        is_flow = isinstance(own, diffusers.FlowMatchEulerDiscreteScheduler)
        flow = {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}

        class OnSigmas(kind):
            def set_timesteps(self, num_inference_steps=None, device=None, sigmas=None, mu=None):
                super().set_timesteps(len(timesteps))
                self.timesteps, self.sigmas = timesteps, torch.tensor([*given, 0])

            def scale_noise(self, picture, timestep, noise):
                return picture.lerp(noise, given[0])

            def step(self, output, timestep, x, return_dict=False):
                seeded = {"generator": generator} if settings else {}
                return super().step(output, timestep, x, return_dict=False, **seeded)

        return (
            OnSigmas(**flow, **settings)
            if is_flow
            else OnSigmas.from_config(own.config, **settings)
        )

    given = sigmas
    return make
