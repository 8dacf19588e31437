"""One small plan from the real compiler, loaded and bound directly."""

import gc
import shutil
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.support.servers import eventually
from warmkiln_service.backends.base import BuildSpec
from warmkiln_service.backends.choices import Choices
from warmkiln_service.backends.inductor import InductorBackend
from warmkiln_service.models.random.checkpoints import randomised
from warmkiln_service.models.weights import CPU, Weights

pytestmark = pytest.mark.slow
BACKEND = InductorBackend(torch.device("cpu"))
SIZE = (2, 512, 96, 96)


def network():
    return nn.Sequential(nn.Conv2d(512, 512, 3, padding=1), nn.SiLU(), nn.Conv2d(512, 3, 3))


def with_weights(seed):
    return randomised(network, torch.Generator().manual_seed(seed))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, scratch = tmp_path_factory.mktemp("plan"), tmp_path_factory.mktemp("scratch")
    with torch.device("meta"):
        module = network().requires_grad_(False)
    build_spec = BuildSpec(
        module, lambda module, inputs: {"output": module(inputs["x"])}, {"x": SIZE}
    )
    with pytest.MonkeyPatch.context() as patch:
        for name in ("LIBRARY_PATH", "TORCHINDUCTOR_CACHE_DIR"):  # a build sets these
            patch.setenv(name, "")
        BACKEND.build(build_spec, folder, scratch)
    return folder


@pytest.fixture(scope="module")
def picture():
    return torch.randn(SIZE, generator=torch.Generator().manual_seed(0))


def test_a_plan_holds_our_kernel_and_no_weights(folder):
    code = (folder / "plan.so").read_bytes()
    assert b"aoti_torch_cpu_winograd_conv" in code
    assert len(code) < with_weights(0)[0].weight.nbytes


def test_a_plan_records_what_was_timed_and_chosen(folder):
    choices = Choices.read(folder)
    assert choices.rewrites == {"winograd": 1, "channels_last": 1}
    (choice,) = choices.measured.values()
    assert list(choice.seconds) == ["tile_4", "tile_6", "tile_2", "pytorch"]
    assert choice.seconds[choice.chosen] <= 1.05 * min(choice.seconds.values())


def test_binding_changes_no_other_engine_and_strides_do_not_matter(folder, picture):
    plan, modules = BACKEND.load(folder), [with_weights(seed) for seed in (1, 2)]
    engines = [BACKEND.bind(plan, Weights(module)) for module in modules]
    for module, engine in zip(modules, engines, strict=True):
        actual = engine({"x": picture.contiguous(memory_format=torch.channels_last)})["output"]
        torch.testing.assert_close(actual, module(picture), atol=1e-4, rtol=1e-4)


def test_what_the_plan_would_misread_is_refused(folder, picture):
    plan = BACKEND.load(folder)
    engine = BACKEND.bind(plan, Weights(with_weights(1)))
    for wrong in (picture[:1], picture.double()):
        with pytest.raises(ValueError, match="the plan takes"):
            engine({"x": wrong})
    misshapen = with_weights(1)
    misshapen[0].bias.data = misshapen[0].bias[1:]
    with pytest.raises(ValueError, match=r"name=.0\.bias"):
        BACKEND.bind(plan, Weights(misshapen))


def test_python_goes_on_while_a_plan_runs(folder, picture, monkeypatch):
    """Holding the GIL would stop the server's event loop for a whole step."""
    plan, is_inside, was_seen = BACKEND.load(folder), [False], threading.Event()
    engine, call = BACKEND.bind(plan, Weights(with_weights(1))), plan.library._run

    def watched(*arguments):
        is_inside[0] = True
        status = call(*arguments)
        is_inside[0] = False
        return status

    def run_until_seen():
        while not was_seen.is_set():
            output = engine({"x": picture})["output"]
        return output

    monkeypatch.setattr(plan.library, "_run", watched)
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so this thread runs only where the other gives up the GIL
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(run_until_seen)
        try:
            eventually(lambda: is_inside[0])
        finally:
            was_seen.set()
            sys.setswitchinterval(usual)
    assert running.result().isfinite().all()


def test_engines_share_laid_out_weights_and_leave_nothing_behind(folder, picture, tmp_path):
    weights = Weights(with_weights(1))
    copies = [shutil.copytree(folder, tmp_path / str(number)) for number in range(50)]
    engines = [BACKEND.bind(BACKEND.load(copy), weights) for copy in copies]
    output = weakref.ref(engines[-1]({"x": picture})["output"])
    shared = [weakref.ref(tensor) for key, tensor in weights._held.items() if key[-1] != CPU]
    assert len(shared) == len(weights.meta_module.state_dict())
    assert str(tmp_path) in Path("/proc/self/maps").read_text()
    del engines
    gc.collect()
    assert output() is None
    assert [each() for each in shared if each() is not None and each().ndim > 1] == []
    mapped = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    # The system keeps the first library to define a C++ inline variable, which others share.
    assert len([name for name in mapped if str(tmp_path) in name]) <= 1
