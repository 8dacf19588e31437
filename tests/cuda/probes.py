"""What tests run in a process on the null driver: `python -m tests.cuda.probes NAME FOLDER`."""

import sys
from pathlib import Path

import torch
from torch import nn

from warmkiln_service.backends.base import BuildSpec
from warmkiln_service.backends.inductor import InductorBackend
from warmkiln_service.config.recipe import Recipe
from warmkiln_service.memory.request_memory import is_out_of_memory
from warmkiln_service.models.pinned import pinned_copy
from warmkiln_service.models.weights import Weights

DEVICE = torch.device("cuda", 0)


def out_of_memory_in_a_convolution(scratch):
    """Prints the error, and whether it is taken for a lack of memory."""

    def run(module, inputs):
        return {"output": module(inputs["picture"])}

    module, size = nn.Conv2d(8, 512, 3, bias=False), (1, 8, 512, 512)
    backend = InductorBackend(DEVICE)
    spec = BuildSpec(
        nn.Conv2d(8, 512, 3, bias=False, device="meta"),
        run,
        {"picture": size},
        backend.adapt(Recipe(), "vae_decoder"),
    )
    (folder := scratch / "plan").mkdir()
    backend.build(spec, folder, scratch)
    engine = backend.bind(backend.load(folder), Weights(module, device=DEVICE))
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((200 << 20) / torch.cuda.mem_get_info()[1])
    try:
        engine({"picture": torch.empty(size, device=DEVICE)})
    except RuntimeError as error:
        print(error, is_out_of_memory(error), sep="\n")


def pinned(scratch):
    """Prints whether the driver has a copy's pages while it is held, and after."""
    torch.cuda.init()
    copy = pinned_copy(torch.ones(1000), DEVICE)
    address, runtime = copy.data_ptr(), torch.cuda.cudart()
    print(copy.is_pinned())
    del copy
    print(int(runtime.cudaHostUnregister(address)) == 0)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
