"""The settings of `warmkiln serve`. Importing this does not import torch."""

import argparse
import os
import re
import socket
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from warmkiln.errors import InvalidArgumentError, quoted, suggestion
from warmkiln.transport import CACHE_ADDRESS, INFERENCE_ADDRESS, MAX_LEASE_SECONDS
from warmkiln_cache.eviction import DEFAULT_MAX_SIZE
from warmkiln_cache.hosting import settings
from warmkiln_cache.hosting.settings import Address, Count, Size
from warmkiln_cache.settings import ConnectionSettings
from warmkiln_service.recipe import Precision, Quantization

MAX_MODELS = 64
MAX_THREADS = 1024
_MODEL_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")


def _valid_models(models: dict[str, str]) -> dict[str, str]:
    if not 1 <= len(models) <= MAX_MODELS:
        raise ValueError(f"give 1 to {MAX_MODELS} models")
    for name, source in models.items():
        if not _MODEL_NAME.fullmatch(name):
            raise ValueError(
                f"the name {quoted(name)} must be up to 64 letters, digits, '.', '_' and '-'"
            )
        if not source:
            raise ValueError(f"{name} needs a source: a diffusers folder, a hub id, or demo")
    return models


def _as_list(value: object) -> object:
    """A flag or a variable is one string."""
    if isinstance(value, str):
        return [name.strip() for name in value.split(",") if name.strip()]
    return value


def _as_table(value: object) -> object:
    if not isinstance(value, str):
        return value
    table = {}
    for pair in filter(str.strip, value.split(",")):
        name, equals, method = (piece.strip() for piece in pair.partition("="))
        if not equals or name in table:
            raise ValueError(f"write each component once, as COMPONENT=METHOD, not {quoted(pair)}")
        table[name] = method
    return table


Names = Annotated[tuple[str, ...], BeforeValidator(_as_list)]


def _limit(default: int, meaning: str) -> int:
    return Field(default=default, description=meaning)


class Settings(ConnectionSettings, settings.ServerSettings, frozen=True):
    models: Annotated[dict[str, str], AfterValidator(_valid_models)] = Field(
        default={"demo": "demo"}
    )
    listen: Address = Field(default=INFERENCE_ADDRESS, description="HOST:PORT to listen on")
    cache: Address | None = Field(
        default=None, description="HOST:PORT of a cache service (default: an embedded one)"
    )
    local_copy: bool = Field(
        default=True, description="with --cache: keep plans on disk, to restart when it is away"
    )
    local_cache_size: Size = Field(
        default_factory=lambda: DEFAULT_MAX_SIZE,
        description="the limit on that copy, or on the embedded cache (default: 20GiB)",
    )
    build: Literal["auto", "never"] = Field(
        default="auto", description="auto; or never, to use only what other replicas publish"
    )
    backend: str = Field(default="auto", description="auto, inductor or eager")
    precision: Literal["auto", Precision] = Field(
        default="auto", description="auto, fp32, bf16 or fp16"
    )
    threads: Annotated[Count, Field(le=MAX_THREADS)] | None = Field(
        default=None, description="threads to compute on (default: the cores, within the CPU quota)"
    )
    components: Names = Field(
        default_factory=lambda: ("denoiser", "vae_decoder"),
        description="those that get engines, with commas between: denoiser, vae_decoder, "
        "vae_encoder, text_encoder, text_encoder_2 (default: the first two)",
    )
    disable_rewrites: Names = Field(
        default_factory=tuple, description="rewrites to switch off, with commas between"
    )
    quantize: Annotated[dict[str, Quantization], BeforeValidator(_as_table)] = Field(
        default_factory=dict,
        description="lossy: COMPONENT=int8_weights or COMPONENT=int8_dynamic, with commas between",
    )
    quantize_layers: Literal["faster", "all"] = Field(
        default="faster", description="faster: only those that are timed as faster in int8; or all"
    )
    device: str = Field(default="auto", description="auto, cpu, cuda or cuda:N")
    replica: str = Field(
        default_factory=socket.gethostname,
        max_length=253,
        description="this replica's name in responses (default: the host name)",
    )
    max_pixels: Count = _limit(2048 * 2048, "the largest width times height")
    max_side: Count = _limit(4096, "the largest width or height")
    max_batch_size: Count = _limit(8, "images in one request")
    max_steps: Count = _limit(150, "denoising steps")
    max_prompt_tokens: Count = _limit(616, "a prompt's padded length")
    max_running_requests: Count = _limit(2, "requests that take turns on the device")
    max_queued_requests: Count = _limit(64, "requests that wait behind those")
    max_compile_shapes: Count = _limit(32, "shapes and requests in one Compile")
    max_builds: Count = _limit(1, "builds that run at once")
    max_pending_builds: Count = _limit(64, "builds that run or wait")
    max_engines: Count = _limit(256, "engines kept loaded")
    max_cached_prompts: Count = _limit(256, "embeddings kept, each of up to 75 tokens")
    build_timeout_seconds: Count = _limit(3600, "when a build counts as hung")
    build_retry_seconds: Count = _limit(600, "the wait after a failed build, doubled each time")
    build_lease_seconds: Annotated[Count, Field(le=MAX_LEASE_SECONDS)] = _limit(
        30, "how soon another takes over the build of a replica that dies"
    )
    build_wait_seconds: Count = _limit(60, "with --build never: the wait for another to start")
    cache_timeout_seconds: Annotated[Count, Field(le=3600)] = _limit(5, "a call to the cache")

    def limits(self) -> dict[str, int]:
        return {name: value for name, value in self if type(value) is int and name != "threads"}

    def check_credentials(self) -> None:
        """Before models load, so that a bad file is reported at once."""
        if self.trusted_keys and not self.signing_key and self.build != "never":
            raise InvalidArgumentError(
                "with --trusted-keys, no replica would use this one's unsigned builds: "
                "add --signing-key, or --build never"
            )
        self.connect(self.cache or CACHE_ADDRESS, self.cache_timeout_seconds).close()


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        action="append",
        metavar="NAME=SOURCE",
        help="a model to serve: a diffusers folder, a hub id, demo, random:sd15 or random:sdxl. "
        "Repeat it for more; the first is the default (default: demo)",
    )
    parser.add_argument("--config", metavar="FILE", help="a TOML file of settings")
    settings.add_flags(parser, Settings)


def read_settings(given: argparse.Namespace, environment: Mapping[str, str]) -> Settings:
    file: settings.Layer = {}
    if config := given.config or environment.get("WARMKILN_CONFIG"):
        path = Path(config).expanduser()
        file = settings.from_file(Settings, path)
        if "models" in file:
            file["models"] = _from_tables(file["models"][0], path), file["models"][1]
    variables = settings.from_environment(Settings, "WARMKILN_", environment)
    if "models" in variables:
        pairs, origin = variables["models"]
        variables["models"] = _from_pairs(filter(str.strip, pairs.split(",")), origin), origin
    flags = settings.from_flags(Settings, given)
    if given.model:
        flags["models"] = _from_pairs(given.model, "--model"), "--model"
    chosen = settings.resolve(Settings, file, variables, flags)
    chosen.check_credentials()
    return chosen


def _from_pairs(pairs: Iterable[str], origin: str) -> dict[str, str]:
    models: dict[str, str] = {}
    for pair in pairs:
        name, equals, source = (piece.strip() for piece in pair.partition("="))
        if not equals:
            if not _MODEL_NAME.fullmatch(name):
                raise InvalidArgumentError(
                    f"{origin}: {quoted(pair)} needs a name for callers to use: write NAME=SOURCE"
                )
            source = name
        if name in models:
            raise InvalidArgumentError(f"{origin}: two models are named {quoted(name)}: rename one")
        models[name] = source
    return models


def _from_tables(tables: object, file: Path) -> dict[str, str]:
    shape = 'write each model as [models.NAME] with source = "SOURCE"'
    if not isinstance(tables, dict):
        raise InvalidArgumentError(f"{file}: {shape}")
    models = {}
    for name, table in tables.items():
        entry = table if isinstance(table, dict) else {"source": table}
        for key, value in entry.items():
            if key != "source":
                dotted = f'a name with a dot needs quotes: [models."{name}.{key}"]'
                advice = dotted if isinstance(value, dict) else suggestion(key, ["source"])
                raise InvalidArgumentError(
                    f"{file}: unknown key {quoted(key)} in models.{name}; {advice}"
                )
        if not isinstance(source := entry.get("source"), str):
            raise InvalidArgumentError(f"{file}: models.{name} has no source: {shape}")
        models[name] = _beside(file, source.strip())
    return models


def _beside(file: Path, source: str) -> str:
    """A folder in a config file is relative to that file, wherever the server is started."""
    nearby = os.path.join(file.parent, source)  # noqa: PTH118 - Path would drop a leading "./"
    is_folder = source.startswith(".") or (source not in ("", "demo") and Path(nearby).exists())
    return nearby if is_folder else source
