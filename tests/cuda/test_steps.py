"""A step makes no wait and no pageable copy, in any family, as the driver itself counts them."""

import pytest

from tests.cuda.counting import assert_a_step_never_waits, one_step
from tests.support import cases, transformer_zoo
from warmkiln_service.pipeline.schedulers.names import SAMPLERS

TRANSFORMERS = "z-image", "klein", "klein-base", "qwen-image", "krea2", "kontext"
_TASKS = {"": {}, "inpainting ": cases.IMAGE | cases.MASK}  # that adds noise at every step
REQUESTS = {
    "DeepCache": cases.request_for("sd", deep_cache_interval=2, batch_size=2),
    **{name: cases.CASES[name].request for name in ("sdxl-refiner", "sdxl-control-inpaint")},
    **{name: transformer_zoo.request_for(name) for name in TRANSFORMERS},
    **{
        n: cases.request_for(n)
        for n in ("sd", "lcm", "sdxl", "sd3", "flux", "kandinsky", "cascade")
    },
    **{
        n: cases.CASES[n].request
        for n in ("sd-inpaint", "sd-lora", "sd-two-controls", "flux-inpaint")
    },
    **{
        f"{task}{model} with {name}": cases.request_for(model, scheduler=name, **options)
        for model in ("sd", "flux")
        for task, options in _TASKS.items()
        for name in (*SAMPLERS, "dpmpp_2m_karras", "unipc_simple")
    },
}


@pytest.mark.timeout(1200)
def test_no_step_waits(gpu, zoo, transformer_zoo, subtests):
    settings = zoo.settings()
    settings["models"] |= transformer_zoo.settings(*TRANSFORMERS)["models"]
    with gpu.serve(backend="eager", **settings) as kiln:
        for name, request in REQUESTS.items():
            with subtests.test(name):
                assert_a_step_never_waits(kiln, request)
        assert one_step(kiln, REQUESTS["sd"], preview_every=1).waits >= 1  # so they are counted
