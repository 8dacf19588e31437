"""A scheduler honours every setting of the model, or is refused and not listed."""

import shutil

import diffusers
import pytest

from tests.support.cases import request_for
from tests.support.checkpoints import edit_json, load
from tests.support.pictures import EQUAL_DB, diffusers_pipeline, oracle, psnr
from tests.support.servers import inference_server
from warmkiln import Client, FailedPreconditionError, InvalidArgumentError
from warmkiln_service.pipeline.schedulers import Sampling

CONFIG = "scheduler/scheduler_config.json"


def with_scheduler(zoo, folder, scheduler):
    shutil.copytree(zoo.home / "sdxl", folder)
    scheduler.save_pretrained(folder / "scheduler")
    edit_json(folder / "model_index.json", scheduler=["diffusers", type(scheduler).__name__])
    return folder


def drawn_by(folder, kind=None, **settings):
    pipeline = diffusers_pipeline(folder)
    own = pipeline.scheduler
    pipeline.scheduler = (kind or type(own)).from_config(own.config, **settings)
    return oracle("a red circle", 7, pipeline, steps=4, guidance_scale=4, width=64, height=64)


def serving(home, folder, **own):
    return inference_server(home, backend="eager", models={"m": {"source": str(folder), **own}})


def test_an_edm_model_gets_the_edm_counterpart_and_no_other(zoo, tmp_path):
    folder = with_scheduler(zoo, tmp_path / "m", diffusers.EDMDPMSolverMultistepScheduler())
    expected = drawn_by(folder, diffusers.EDMEulerScheduler)
    assert psnr(drawn_by(folder, diffusers.EulerDiscreteScheduler), expected) < EQUAL_DB
    with serving(tmp_path, folder) as address, Client(address) as kiln:
        assert psnr(kiln.generate(**request_for("m", scheduler="euler")).images[0], expected) > 55
        listed = set(kiln.list_models()[0].schedulers)
        samplers = "euler", "dpmpp_2m", "dpmpp_2m_sde"
        ends = "", "_karras", "_normal"
        assert listed == {"default", *(each + end for each in samplers for end in ends)}
        second = kiln.generate(**request_for("m", scheduler="dpmpp_2m")).images[0]
        assert psnr(second, drawn_by(folder)) > 55
        with pytest.raises(InvalidArgumentError, match="cannot use the setting 'sigma_data'"):
            kiln.generate(**request_for("m", scheduler="ddim"))


def test_zero_terminal_snr_is_never_dropped(zoo, tmp_path):
    own = diffusers.EulerDiscreteScheduler(
        prediction_type="v_prediction", rescale_betas_zero_snr=True
    )
    with serving(tmp_path, with_scheduler(zoo, tmp_path / "m", own)) as address:
        listed = Client(address).list_models()[0].schedulers
        assert ("heun" in listed, "euler_a" in listed) == (False, True)
        with pytest.raises(InvalidArgumentError, match="rescale_betas_zero_snr"):
            Client(address).generate(**request_for("m", scheduler="heun"))


def test_betas_that_the_file_leaves_to_its_class_carry_over(zoo, tmp_path):
    folder = with_scheduler(zoo, tmp_path / "m", diffusers.LCMScheduler())
    expected = drawn_by(folder, diffusers.HeunDiscreteScheduler)
    (folder / CONFIG).write_text('{"timestep_spacing": "leading"}')
    assert psnr(drawn_by(folder, diffusers.HeunDiscreteScheduler), expected) < EQUAL_DB
    with serving(tmp_path, folder) as address:
        result = Client(address).generate(**request_for("m", scheduler="heun"))
    assert psnr(result.images[0], expected) > 55


@pytest.mark.parametrize("setting", [{"a_new_schedule": 2}, {"use_flow_sigmas": True}])
def test_a_setting_that_its_own_scheduler_lacks_is_named(zoo, tmp_path, setting):
    edit_json((folder := shutil.copytree(zoo.home / "sdxl", tmp_path / "m")) / CONFIG, **setting)
    with pytest.raises(FailedPreconditionError, match=f"a setting .*{next(iter(setting))}"):
        load(folder, tmp_path)


def test_normal_is_the_checkpoints_own_spacing_for_a_diffusion_model(keeper):
    plain, normal = (
        keeper.generate(**request_for("sd", scheduler=n)) for n in ("heun", "Heun Normal")
    )
    assert plain.files == normal.files


def test_a_prediction_type_is_refused_for_a_flow_model(zoo, tmp_path):
    with pytest.raises(FailedPreconditionError, match="prediction_type"):
        load(zoo.home / "flux", tmp_path, prediction_type="v_prediction")


def test_a_distilled_model_or_a_request_takes_trailing_timesteps(keeper, zoo, tmp_path):
    folder = zoo.home / "sdxl"
    expected = drawn_by(folder, timestep_spacing="trailing")
    assert psnr(drawn_by(folder), expected) < EQUAL_DB
    with serving(tmp_path, folder, distilled=True) as address:
        for name in ("default", "euler"):
            result = Client(address).generate(**request_for("m", scheduler=name))
            assert psnr(result.images[0], expected) > 55
    model = load(folder, tmp_path, distilled=True)
    assert model.timesteps(Sampling(), 4)[0] == (999, 749, 499, 249)
    asked = keeper.generate(**request_for("sdxl", timestep_spacing="trailing"))
    assert (psnr(asked.images[0], expected) > 55, asked.warnings) == (True, [])
