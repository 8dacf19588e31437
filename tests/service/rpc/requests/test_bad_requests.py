import re

import grpc
import pytest
from google.rpc.error_details_pb2 import BadRequest
from grpc_status import rpc_status
from hypothesis import given
from hypothesis import strategies as st

from warmkiln import FailedPreconditionError, InvalidArgumentError, NotFoundError, WarmkilnError
from warmkiln.v1 import inference_pb2 as pb
from warmkiln.v1.inference_pb2_grpc import InferenceServiceStub
from warmkiln_service.serving.generation.run import Run


@pytest.mark.parametrize(
    ("options", "field", "fix"),
    [
        ({"width": 130}, "width", "nearest is 128"),
        ({"height": -8}, "height", "nearest is 8"),
        ({"height": 2**31 - 1}, "height", "nearest is 4096"),
        ({"width": 4096, "height": 4096}, "width", "2048x2048"),
        ({"width": 2**40}, "width", "out of range"),
        ({"width": "wide"}, "width", "cannot be 'wide'"),
        ({"batch_size": 9}, "batch_size", "nearest is 8"),
        ({"batch_size": -1}, "batch_size", "nearest is 1"),
        ({"steps": 151}, "steps", "nearest is 150"),
        ({"steps": 60, "scheduler": "lcm"}, "steps", "nearest is 50"),
        ({"scheduler": "eulera"}, "scheduler", "did you mean 'euler_a'"),
        ({"guidance_scale": float("nan")}, "guidance_scale", "from -100 to 100"),
        ({"guidance_scale": float("inf")}, "guidance_scale", "nearest is 100"),
        ({"seed": -1}, "seed", "out of range"),
        ({"seed": 2**64 - 1, "batch_size": 2}, "seed", f"nearest is {2**64 - 2}"),
        ({"miss_policy": 9}, "miss_policy", "0 to 3"),
        ({"miss_policy": "wiat"}, "miss_policy", "did you mean 'wait'"),
        ({"image_format": 9}, "image_format", "0 to 3"),
        ({"negative_prompt": "red " * 601}, "negative_prompt", "shorten it to 600"),
        ({"negative_prompt": " " * 40_000}, "negative_prompt", "shorten it to 32768"),
        ({"deep_cache_interval": -1}, "deep_cache_interval", "nearest is 0"),
        ({"deep_cache_interval": 51}, "deep_cache_interval", "nearest is 50"),
        ({"preview_every": -1}, "preview_every", "nearest is 0"),
        ({"request_id": "x" * 129}, "x-request-id", "128"),
        ({"request_id": "a\nb"}, "request_id", "ASCII"),
        ({"step": 3}, "step", "did you mean 'steps'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_field_is_named_with_its_fix(eager, options, field, fix):
    with pytest.raises(InvalidArgumentError) as caught:
        eager.generate("a red circle", **options)
    assert caught.value.field == field
    assert field in str(caught.value)
    assert fix in str(caught.value)


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"sizes": [(128, 128), (128, 100)]}, "shapes[1].height"),
        ({"prompt_tokens": 100}, "shapes[0].prompt_tokens"),
        ({"requests": [pb.GenerateRequest(steps=999)]}, "requests[0].steps"),
        ({"components": ["unet"]}, "components"),
        ({"components": ["text_encoder"]}, "components"),
        ({"sizes": [(64, 64)] * 33}, "shapes"),
    ],
)
def test_compile_names_the_bad_entry(eager, options, field):
    with pytest.raises(InvalidArgumentError) as caught:
        eager.compile(**options)
    assert caught.value.field == field


@given(width=st.integers(-(2**31), 2**31 - 1) | st.integers(0, 5000), height=st.integers(0, 5000))
def test_following_the_advice_leads_to_a_valid_size(eager, width, height):
    size = {"width": width, "height": height}
    for _ in range(3):  # one piece of advice for each side, and one for the area
        try:
            eager.compile_dry_run([tuple(size.values())])
            return
        except InvalidArgumentError as error:
            if area := re.search(r"valid size is (\d+)x(\d+)", str(error)):
                size = {"width": int(area[1]), "height": int(area[2])}
            else:
                size[error.field.rpartition(".")[2]] = int(str(error).rpartition(" ")[2])
    assert eager.compile_dry_run([tuple(size.values())]) == []


@pytest.mark.parametrize("name", ["dmeo", "/etc/passwd", "é\n" * 50_000], ids=len)
def test_an_unknown_model_lists_the_known_ones_on_one_line(eager, name):
    with pytest.raises(NotFoundError, match=r"Known: demo, sd2, sdxl$") as caught:
        eager.generate("a red circle", model=name)
    assert "\n" not in str(caught.value)


def test_model_hash_pins_the_model(eager):
    demo, other, _ = (model.model_hash for model in eager.list_models())
    assert eager.generate("", steps=1, model_hash=demo).model_hash == demo
    with pytest.raises(FailedPreconditionError, match=demo):
        eager.generate("", model_hash=other)


def test_a_bare_client_gets_standard_details(eager):
    with grpc.insecure_channel(eager.address) as channel, pytest.raises(grpc.RpcError) as caught:
        InferenceServiceStub(channel).Generate(pb.GenerateRequest(width=3))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    details, violations = rpc_status.from_call(caught.value).details, BadRequest()
    assert any(detail.Unpack(violations) for detail in details)
    assert violations.field_violations[0].field == "width"


def test_an_unexpected_exception_stays_in_the_servers_log(eager, monkeypatch, caplog):
    def broken(*arguments):
        raise KeyError("/srv/secret/path")

    monkeypatch.setattr(Run, "pictures", broken)
    with pytest.raises(WarmkilnError, match=r"^internal error: see incident \w+ in") as caught:
        eager.generate("")
    assert caught.value.code == grpc.StatusCode.INTERNAL
    assert "/srv/secret/path" in caplog.text
    assert str(caught.value).split()[4] in caplog.text
