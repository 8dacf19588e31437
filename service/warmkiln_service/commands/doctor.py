"""`warmkiln doctor`"""

import sys
from collections.abc import Sequence
from importlib.metadata import version

from warmkiln.cli import output
from warmkiln.cli.arguments import Parser
from warmkiln.cli.listings import print_machine
from warmkiln.v1.inference_pb2 import GetServerInfoResponse
from warmkiln_service.config.settings import DEVICES
from warmkiln_service.system.quiet import quiet_libraries


def main(argv: Sequence[str]) -> None:
    parser = Parser("warmkiln doctor", "Say what this machine can build and run. Needs no server.")
    parser.add_argument("--device", default="auto", help=DEVICES)
    parser.add_json()
    given = parser.parse_args(argv)
    quiet_libraries()

    from warmkiln_service.backends import open_backends
    from warmkiln_service.backends.inductor import InductorBackend
    from warmkiln_service.commands import doctor_checks, doctor_probe
    from warmkiln_service.engines.hardware import choose_device, fast_precisions
    from warmkiln_service.rpc import replies
    from warmkiln_service.system.threads import default_threads

    device = choose_device(given.device)
    usual, *others = fast_precisions(device)
    found = GetServerInfoResponse(
        version=version("warmkiln"),
        hardware=replies.machine(device, default_threads()),
        precision=usual,
        backends=replies.backends(open_backends(device, {})),
        problems=doctor_checks.problems(),
    )
    (inductor,) = (each for each in found.backends if each.name == InductorBackend.name)
    if inductor.can_build:
        print("building a tiny plan, which takes up to a minute", file=sys.stderr)
        if failure := doctor_probe.failure_on(device):
            inductor.can_build = False
            inductor.reason = failure
    if given.json:
        output.print_json(found)
        return
    packages = ("warmkiln", "torch", "diffusers", "transformers", "grpcio")
    print(", ".join(f"{name} {version(name)}" for name in packages))
    also = ", and bf16 for transformers and all else that may overflow" if "bf16" in others else ""
    print(f"precision auto means {usual} here{also}")
    print_machine(found.hardware, found.backends)
    for problem in found.problems:
        print(f"problem: {problem}")
