import asyncio

import pytest

from tests.support.servers import free_address
from warmkiln import AsyncClient, InvalidArgumentError, UnavailableError


def call(address, method, *arguments, **keywords):
    async def run():
        async with AsyncClient(address) as kiln:
            return await getattr(kiln, method)(*arguments, **keywords)

    return asyncio.run(run())


def test_generate_matches_the_blocking_client(eager):
    events, options = [], {"seed": 4, "steps": 2, "batch_size": 2, "request_id": "mine"}
    result = call(eager.address, "generate", "a red circle", on_event=events.append, **options)
    assert result.files == eager.generate("a red circle", **options).files
    assert (result.request_id, result.images[1].size, len(events)) == ("mine", (128, 128), 3)


@pytest.mark.parametrize(
    "method", ["compile", "compile_dry_run", "list_models", "list_engines", "server_info"]
)
def test_the_other_calls_match_too(eager, method):
    assert call(eager.address, method) == getattr(eager, method)()


def test_errors_are_typed(eager):
    with pytest.raises(InvalidArgumentError) as caught:
        call(eager.address, "generate", "", width=3)
    assert caught.value.field == "width"
    with pytest.raises(UnavailableError, match=r"cannot reach 127\.0\.0\.1"):
        call(free_address(), "list_models")
