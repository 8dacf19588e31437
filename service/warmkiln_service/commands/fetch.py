"""`warmkiln fetch`"""

import os
from collections.abc import Sequence
from typing import Any

from warmkiln.cli.arguments import Parser
from warmkiln.errors import FailedPreconditionError, WarmkilnError
from warmkiln_hosting.logs import start_logging
from warmkiln_service.config.settings import add_flags, read_settings
from warmkiln_service.system.quiet import quiet_libraries


def main(argv: Sequence[str]) -> None:
    parser = Parser(
        "warmkiln fetch",
        "Download, convert and hash what `warmkiln serve` would, without loading it, so that it\n"
        "can start with --offline. It takes the same flags, variables and file.",
    )
    parser.add_argument("sources", nargs="*", metavar="SOURCE", help="in place of --model")
    add_flags(parser)
    given = parser.parse_args(argv)
    named = (f"model-{at}={source}" for at, source in enumerate(given.sources, 1))
    given.model = [*(given.model or ()), *named]
    settings = read_settings(given, os.environ)
    start_logging(settings.log_level, settings.log_format)
    quiet_libraries()

    import torch
    from diffusers import AutoencoderKL, ControlNetModel

    from warmkiln_service.models.add_ons.ip_adapter import IpAdapter
    from warmkiln_service.models.parts import pin_weights
    from warmkiln_service.models.sources.weight_store import open_weight_store
    from warmkiln_service.pipeline.loading.add_ons import AddOnLoader
    from warmkiln_service.serving.catalog.checkpoints import with_checkpoints
    from warmkiln_service.serving.catalog.repository import loader_for

    settings = with_checkpoints(settings, everything=True)
    models = {name: settings.of_model(name) for name in settings.models}
    own_vaes = (each.vae for each in models.values() if each.vae not in ("", *settings.vaes))
    add_ons = dict.fromkeys([*settings.vaes.values(), *own_vaes], AutoencoderKL)
    add_ons |= dict.fromkeys(settings.controlnets.values(), ControlNetModel)
    wanted: list[tuple[str, Any]] = [(each.source, each) for each in models.values()]
    wanted += [*add_ons.items(), *((each, IpAdapter) for each in settings.ip_adapters.values())]
    failures = []
    with open_weight_store(settings.data_dir) as weight_store:
        loader = loader_for(settings, weight_store, torch.device("cpu"))
        others = AddOnLoader(loader, settings.image_encoders)
        for label, what in wanted:
            try:
                if what is IpAdapter:
                    parts = list(others.find_ip_adapter(label))
                elif isinstance(what, type):
                    parts = [others.find(label, what)]
                else:
                    layout = loader.layout(what)
                    layout.check_variant(what.variant)
                    parts = list(loader.sources(layout).values())
                for kind, origin in parts:
                    source = loader.source_of(origin)
                    source.fetched(with_weights=(is_module := issubclass(kind, torch.nn.Module)))
                    if is_module:
                        pin_weights(source, weight_store)
            except (WarmkilnError, OSError) as error:
                failures.append(f"{label}: {error}")
            else:
                print(f"{label} is ready")
    if failures:
        raise FailedPreconditionError("; ".join(failures))
