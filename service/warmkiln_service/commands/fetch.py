"""`warmkiln fetch`"""

import os
from collections.abc import Callable, Sequence
from functools import partial

from warmkiln.cli.arguments import Parser
from warmkiln.errors import FailedPreconditionError, WarmkilnError
from warmkiln_hosting.logs import start_logging
from warmkiln_service.config.models import ModelSettings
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

    from warmkiln_service.models.parts import pin_weights
    from warmkiln_service.models.sources.weight_store import open_weight_store
    from warmkiln_service.pipeline.loading.add_on_kinds import ADD_ON_KINDS, VAE
    from warmkiln_service.pipeline.loading.add_ons import AddOnLoader, Found
    from warmkiln_service.pipeline.loading.loader import Loader
    from warmkiln_service.serving.catalog.checkpoints import with_checkpoints

    settings = with_checkpoints(settings, everything=True)
    models = [settings.of_model(name) for name in settings.models]
    add_ons = [(kind, each) for kind in ADD_ON_KINDS for each in kind.sources(settings).values()]
    add_ons += [(VAE, each.vae) for each in models if each.vae not in ("", *settings.vaes)]
    failures = []
    with open_weight_store(settings.data_dir) as weight_store:
        loader = Loader.of(settings, weight_store, torch.device("cpu"))
        others = AddOnLoader(loader, settings.image_encoders)

        def parts_of(model: ModelSettings) -> Sequence[Found]:
            layout = loader.layout(model)
            layout.check_variant(model.variant)
            return list(loader.sources(layout).values())

        def fetch(label: str, find: Callable[[], Sequence[Found]]) -> None:
            try:
                for kind, origin in find():
                    source = loader.source_of(origin)
                    is_module = issubclass(kind, torch.nn.Module)
                    source.fetched(with_weights=is_module)
                    if is_module:
                        pin_weights(source, weight_store)
            except (WarmkilnError, OSError) as error:
                failures.append(f"{label}: {error}")
            else:
                print(f"{label} is ready")

        for model in models:
            fetch(model.source, partial(parts_of, model))
        for kind, source in dict.fromkeys(add_ons):
            fetch(source, partial(kind.find, others, source))
    if failures:
        raise FailedPreconditionError("; ".join(failures))
