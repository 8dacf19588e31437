"""Schedulers as people write them in AUTOMATIC1111, Forge and ComfyUI."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmkiln import InvalidArgumentError
from warmkiln_service.pipeline.schedulers.names import NAMES, advice, canonical

SAMPLERS = {
    "euler": ["Euler", "k_euler"],
    "euler_a": ["Euler a", "euler_ancestral", "k_euler_a"],
    "heun": ["Heun"],
    "ddim": ["DDIM"],
    "dpmpp_2m": ["DPM++ 2M", "k_dpmpp_2m"],
    "dpmpp_2m_sde": ["DPM++ 2M SDE", "dpmpp_2m_sde_gpu"],
    "dpmpp_3m_sde": ["DPM++ 3M SDE", "dpmpp_3m_sde_gpu"],
    "dpmpp_sde": ["DPM++ SDE", "dpmpp_sde_gpu"],
    "unipc": ["UniPC", "uni_pc", "uni_pc_bh2"],
    "lcm": ["LCM"],
    "res_multistep": ["Res Multistep"],
    "er_sde": ["ER SDE", "ER-SDE"],
}
SCHEDULES = {"": "", "Uniform": "", "SGM Uniform": "_sgm_uniform", "SGMUniform": "_sgm_uniform"}
SCHEDULES |= {each: f"_{each}" for each in ("karras", "exponential", "beta", "simple", "normal")}
AUTOMATIC = {"dpmpp_2m": "_karras", "dpmpp_sde": "_karras"}
AUTOMATIC |= {"dpmpp_2m_sde": "_exponential", "dpmpp_3m_sde": "_exponential"}
OTHER_SAMPLERS = (
    *("euler_cfg_pp", "euler_ancestral_cfg_pp", "heunpp2", "dpm_2", "DPM2 a", "LMS", "ddpm"),
    *("DPM++ 2S a", "DPM++ 2M SDE Heun", "dpmpp_2m_cfg_pp", "dpmpp_3m", "res_2m", "PLMS", "deis"),
    *("res_multistep_ancestral", "res_multistep_cfg_pp", "DDIM CFG++", "Restart", "DPM fast"),
)
OTHER_SCHEDULES = "ddim_uniform", "KL Optimal", "Polyexponential", "linear_quadratic", "DDIM"
cases = st.sampled_from([str, str.lower, str.upper, str.title])
separators = st.sampled_from([" ", "_", ", ", "/", "  - "])
schedules = st.sampled_from([*SCHEDULES, "Automatic"])
spellings = st.sampled_from([(n, each) for n, theirs in SAMPLERS.items() for each in (n, *theirs)])
seeded = settings(max_examples=300, derandomize=True)


@seeded
@given(spellings, separators, schedules, cases)
def test_every_sampler_goes_with_every_schedule(spelling, separator, schedule, case):
    ours, theirs = spelling
    suffix = AUTOMATIC.get(ours, "") if schedule == "Automatic" else SCHEDULES[schedule]
    assert canonical(case(theirs + separator + schedule)) == ours + suffix
    assert ours + suffix in NAMES


@seeded
@given(
    st.tuples(st.sampled_from(OTHER_SAMPLERS), schedules)
    | st.tuples(st.sampled_from(list(SAMPLERS)), st.sampled_from(OTHER_SCHEDULES)),
    separators,
    cases,
)
def test_one_that_we_lack_is_not_taken_for_another(words, separator, case):
    name = case(separator.join(words))
    assert canonical(name) not in NAMES
    assert "did you mean" not in advice(name, NAMES)


@seeded
@given(st.text() | st.sampled_from(NAMES))
def test_any_text_is_one_of_ours_or_is_left_as_it_is(text):
    assert canonical(text) == text or (text not in NAMES and canonical(text) in NAMES)


@pytest.mark.parametrize(
    ("typed", "start"),
    [
        ("Euler a Karas", "did you mean 'euler_a_karras'?"),
        ("res_multstep", "did you mean 'res_multistep'?"),
        ("eulera karas", "did you mean 'euler_a_karras'?"),
        ("DPM++ 2S a Karras", "Known: default, euler, euler_a,"),
    ],
)
def test_an_error_mends_only_a_slip_of_the_pen(eager, typed, start):
    with pytest.raises(InvalidArgumentError) as caught:
        eager.generate("a", scheduler=typed)
    assert f"unknown scheduler {typed!r}; {start}" in str(caught.value)
