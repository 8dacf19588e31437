"""The settings of a replica that a script may give too."""

from collections.abc import Mapping

from warmkiln.errors import InvalidArgumentError, quoted, suggestion
from warmkiln_cache.settings import ConnectionSettings
from warmkiln_hosting import settings
from warmkiln_service.config.settings import Settings
from warmkiln_service.rewrites import EXACT

COMPONENTS = "denoiser", "controlnet", "vae_decoder", "vae_encoder"
_TAKEN = (
    *ConnectionSettings.model_fields,
    *("cache", "cache_account", "cache_timeout_seconds", "local_copy", "local_cache_size"),
    *("data_dir", "replica", "build", "max_builds", "max_pending_builds"),
    *("miss_build_seconds_per_hour", "build_timeout_seconds", "build_retry_seconds"),
    *("build_lease_seconds", "build_wait_seconds"),
    *("backend", "backend_options", "disable_rewrites", "components"),
)
# A server's values for these may mean nothing to a script that shares its environment.
_NOT_FROM_VARIABLES = "backend", "components"
_OF_THE_PIPELINE = "device", "precision"


def read_settings(given: Mapping[str, object], environment: Mapping[str, str]) -> Settings:
    """Arguments override WARMKILN_* variables."""
    for name in given:
        if name not in _TAKEN:
            is_followed = name in _OF_THE_PIPELINE
            fix = "use the pipeline's own .to()" if is_followed else suggestion(name, _TAKEN)
            problem = f"accelerate has no setting {quoted(name)}; {fix}"
            raise InvalidArgumentError(problem, field=name)
    variables = {
        name: entry
        for name, entry in settings.from_environment(Settings, "WARMKILN_", environment).items()
        if name in _TAKEN and name not in _NOT_FROM_VARIABLES
    }
    arguments = {name: (value, name) for name, value in given.items() if value is not None}
    usual: settings.Layer = {"components": (COMPONENTS, "components")}
    chosen = settings.resolve(Settings, usual, variables, arguments)
    _check_names("backend", (chosen.backend,), ("auto", "inductor"))
    _check_names("components", chosen.components, COMPONENTS)
    _check_names("disable_rewrites", chosen.disable_rewrites, (*EXACT, "int8"))
    chosen.check_credentials()
    return chosen


def _check_names(setting: str, given: tuple[str, ...], known: tuple[str, ...]) -> None:
    for name in given:
        if name not in known:
            problem = f"{setting} has {quoted(name)}; {suggestion(name, known)}"
            raise InvalidArgumentError(problem, field=setting)
