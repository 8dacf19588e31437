"""What the process from which servers and builds are forked has imported."""

import gc
from importlib import import_module

from warmkiln_service.system.quiet import quiet_libraries

quiet_libraries()
for name in (
    "tests.support.forked_builds",
    "warmkiln_service.rpc.servicer",
    "warmkiln_service.rpc.jobs.setup",
    "warmkiln_service.backends.inductor.compiler",
    "torch._inductor.compile_fx",
):
    import_module(name)
gc.freeze()
