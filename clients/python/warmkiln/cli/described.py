"""What the server says of the model that a command names, before any work."""

from contextlib import suppress

from warmkiln.cli.model_names import NO_BATCH, open_model
from warmkiln.client import Client
from warmkiln.errors import FailedPreconditionError, InvalidArgumentError
from warmkiln.v1.inference_pb2 import ListModelsResponse, Model


def described(
    kiln: Client, name: str, timeout: float | None, *, for_a_job: bool
) -> tuple[Model | None, ListModelsResponse]:
    """It opens a checkpoint that is closed. A job does not wait for room in the queue."""
    listed = kiln.catalogue(timeout)
    if not open_model(listed, name):
        send = kiln.submit_job if for_a_job else kiln.generate
        # Whatever else is wrong, the request itself will be told.
        with suppress(InvalidArgumentError, FailedPreconditionError):
            send("", model=name, batch_size=NO_BATCH, timeout=timeout)
        listed = kiln.catalogue(timeout)
    return open_model(listed, name), listed
