"""The settings of `warmkiln serve`. Importing this does not import torch."""

import argparse
import re
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SecretStr,
    ValidationInfo,
    model_validator,
)

from warmkiln.errors import InvalidArgumentError, quoted
from warmkiln.text_files import read_text
from warmkiln.transport import CACHE_ADDRESS, HTTP_ADDRESS, INFERENCE_ADDRESS, MAX_LEASE_SECONDS
from warmkiln_cache.demand_table import MAX_KINDS
from warmkiln_cache.eviction import DEFAULT_MAX_SIZE
from warmkiln_cache.settings import ConnectionSettings
from warmkiln_hosting import settings
from warmkiln_hosting.settings import Address, Count, File, Size
from warmkiln_service.config import models as model_settings
from warmkiln_service.config.access import AccessSettings
from warmkiln_service.config.callers import callers_in
from warmkiln_service.config.forms import Names, as_table
from warmkiln_service.config.jobs import JobSettings
from warmkiln_service.config.memory import BudgetSettings, OffloadSettings
from warmkiln_service.config.model_tree import EMBEDDINGS, LORAS, ModelTree
from warmkiln_service.config.models import Entry, ModelSettings
from warmkiln_service.config.recipe import Precision, Quantization
from warmkiln_service.config.warmup import Warmups, with_paths_beside

DEVICES = "auto, cpu, cuda, cuda:N, xpu or xpu:N"
MAX_MODELS = 64
MAX_NAME = 255
MAX_THREADS = 1024
MAX_ADD_ONS = 1024
_NAMED_FLAGS = {
    "models": "a model to serve: a diffusers folder, a single file, a hub id such as "
    "owner/name@revision, demo, or an architecture such as random:sd15. The first is the default "
    "(default: demo)",
    "loras": "a LoRA file that requests can name",
    "vaes": "a VAE that requests can name: a folder, a single file or a hub id",
    "controlnets": "a ControlNet that requests can name: a folder, a single file or a hub id",
    "ip_adapters": "an IP-Adapter that requests can name: a file, here or on the hub",
    "upscalers": "an upscaler that requests can name: a file, here or on the hub",
}
NamedT = TypeVar("NamedT", bound=Mapping[str, Entry])


def _valid_names(named: NamedT) -> NamedT:
    if len(named) > MAX_ADD_ONS:
        raise ValueError(f"give at most {MAX_ADD_ONS}")
    for name, entry in named.items():
        if not (name.isprintable() and name == name.strip() and 0 < len(name) <= MAX_NAME):
            raise ValueError(
                f"the name {quoted(name)} must be 1 to {MAX_NAME} printable characters, "
                "with no space at either end"
            )
        if not model_settings.in_full(entry).source:
            raise ValueError(f"{name} needs a source: a folder, a file or a hub id")
    return named


def _valid_models(models: dict[str, Entry], others: ValidationInfo) -> dict[str, Entry]:
    if not (models or others.data.get("model_dir")) or len(models) > MAX_MODELS:
        raise ValueError(f"give 1 to {MAX_MODELS} models")
    return _valid_names(models)


def _a_folder(path: Path | None) -> Path | None:
    if path and not path.is_dir():
        raise ValueError(f"{quoted(str(path), 300)} is not a folder")
    return path


def _as_option_tables(value: object) -> object:
    if not isinstance(value, str):
        return value
    tables: dict[str, Any] = {}
    for pair in filter(str.strip, value.split(",")):
        path, equals, text = (piece.strip() for piece in pair.partition("="))
        *outer, key = path.split(".", 2)
        table: Any = tables
        for name in outer:
            table = table.setdefault(name, {}) if isinstance(table, dict) else None
        if not equals or not outer or not isinstance(table, dict) or key in table:
            raise ValueError(f"write each option once, as BACKEND.OPTION=VALUE, not {quoted(pair)}")
        table[key] = text
    return tables


OptionTables = Annotated[dict[str, dict[str, Any]], BeforeValidator(_as_option_tables)]
Named = Annotated[dict[str, str], AfterValidator(_valid_names)]


def _limit(default: int, meaning: str) -> int:
    return Field(default=default, description=meaning)


class Settings(
    BudgetSettings,
    OffloadSettings,
    AccessSettings,
    JobSettings,
    ConnectionSettings,
    settings.ServerSettings,
    frozen=True,
):
    model_dir: Annotated[File, AfterValidator(_a_folder)] = Field(
        default=None,
        description="a folder of checkpoints, each named by its file, or ComfyUI's `models`",
    )
    tokenizer_dir: Annotated[File, AfterValidator(_a_folder)] = Field(
        default=None, description="a folder of tokenizers, for single files with no network"
    )
    models: Annotated[dict[str, Entry], AfterValidator(_valid_models)] = Field(
        default={"demo": "demo"}
    )
    loras: Named = Field(default_factory=dict)
    vaes: Named = Field(default_factory=dict)
    controlnets: Named = Field(default_factory=dict)
    ip_adapters: Named = Field(default_factory=dict)
    upscalers: Named = Field(default_factory=dict)
    image_encoders: Names = Field(
        default_factory=tuple,
        description="CLIP image encoders for IP-Adapters: folders or hub ids, with commas between",
    )
    preview_vae: str = Field(default="", description="the name of a tiny VAE that draws previews")
    embedding_dir: Annotated[File, AfterValidator(_a_folder)] = Field(
        default=None, description="a folder of textual inversions, each named by its file"
    )
    warmup: Warmups = Field(
        default_factory=tuple,
        description="engines to load before it is ready: [MODEL:]WxH[@BATCH+BATCH], with commas",
    )
    warm_from_traffic: Annotated[int, Field(ge=0, le=MAX_KINDS)] = Field(
        default=32,
        description="how many of the fleet's most used shapes to load before it is ready; 0 is off",
    )
    unused_weights_size: Size = Field(
        default_factory=lambda: 50 << 30,
        description="the limit on copies of weights that no server uses (default: 50GiB)",
    )
    lora_dir: Annotated[File, AfterValidator(_a_folder)] = Field(
        default=None, description="a folder of LoRA files, each named by its file"
    )
    lora_cache_size: Size | None = Field(
        default=None,
        description="the limit on weights that are kept with LoRAs merged in "
        "(default: half of what the rest leaves of the memory budget)",
    )
    offload_dir: Annotated[File, AfterValidator(_a_folder)] = Field(
        default=None, description="for weights that no file holds (default: the data directory)"
    )
    offline: bool = Field(default=False, description="use only what has been downloaded already")
    hub_token: SecretStr | None = None  # no flag: others can read a command line
    hub_token_file: File = Field(default=None, description="the hub's token (default: HF_TOKEN)")
    safety_checker: bool = Field(default=True, description="run a model's, if it has one")
    partial_loras: bool = Field(
        default=False, description="apply a LoRA although some of its layers fit nothing"
    )
    png_text: bool = Field(
        default=False, description="write its parameters into a PNG, unless its request says not to"
    )
    log_prompts: bool = Field(default=False, description="write prompts into the log")
    batching: bool = Field(default=True, description="run concurrent requests' steps as one batch")
    listen: Address = Field(default=INFERENCE_ADDRESS, description="HOST:PORT to listen on")
    http: Address | None = None  # its flag needs no value
    http_hosts: Names = Field(
        default_factory=tuple,
        description="with --http: this server's DNS names, with commas between",
    )
    cache: Address | None = Field(
        default=None, description="HOST:PORT of a cache service (default: an embedded one)"
    )
    cache_account: str = Field(
        default="", description="the account that runs the cache on this machine, if not this one"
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
    backend: str = Field(
        default="auto",
        description="auto, fastest, inductor, tensorrt, openvino, onnxruntime, torch-compile "
        "or eager",
    )
    backend_options: OptionTables = Field(
        default_factory=dict,
        description="BACKEND.OPTION=VALUE, with commas between, such as inductor.max_autotune=true",
    )
    precision: Literal["auto", Precision] = Field(
        default="auto", description="auto, fp32, bf16 or fp16"
    )
    threads: Annotated[Count, Field(le=MAX_THREADS)] | None = Field(
        default=None, description="threads to compute on (default: the cores, within the CPU quota)"
    )
    components: Names = Field(
        default_factory=lambda: (
            *("denoiser", "vae_decoder", "vae_encoder"),
            *("prior", "controlnet", "upscaler"),
        ),
        description="those that get engines, with commas between: denoiser, vae_decoder, "
        "vae_encoder, prior, controlnet, upscaler, text_encoder, text_encoder_2, text_encoder_3, "
        "image_encoder, ip_adapter (default: the first six, a language model, "
        "those in quantize, and on a GPU the other text encoders)",
    )
    disable_rewrites: Names = Field(
        default_factory=tuple, description="rewrites to switch off, with commas between"
    )
    quantize: Annotated[
        dict[str, Quantization], BeforeValidator(lambda value: as_table(value, "COMPONENT=METHOD"))
    ] = Field(
        default_factory=dict,
        description="lossy: COMPONENT=METHOD, with commas between: "
        "fp8, int8_weights, int8_dynamic or int4_weights",
    )
    quantize_layers: Literal["faster", "all"] = Field(
        default="faster", description="faster: only those that are timed as faster in int8; or all"
    )
    device: str = Field(default="auto", description=DEVICES)
    replica: str = Field(
        default_factory=socket.gethostname,
        max_length=253,
        description="this replica's name in responses (default: the host name)",
    )
    max_pixels: Count = _limit(2048 * 2048, "the largest width times height")
    max_side: Count = _limit(4096, "the largest width or height")
    # Pillow refuses to open a picture of over twice its own limit, which is the one on inputs.
    max_upscaled_pixels: Annotated[Count, Field(le=178_000_000)] = _limit(
        8192 * 8192, "the largest width times height of an upscaled image"
    )
    max_frames: Count = _limit(1024, "frames in one video")
    # So that a response with lossless frames is within protobuf's 2 GiB.
    max_video_pixels: Annotated[Count, Field(le=600_000_000)] = _limit(
        300_000_000, "width times height times frames, of all the videos in one request"
    )
    max_batch_size: Count = _limit(8, "images in one request")
    max_steps: Count = _limit(150, "denoising steps")
    max_prompt_tokens: Count = _limit(616, "a prompt's padded length")
    max_loras: Count = _limit(8, "LoRAs in one request")
    max_controls: Count = _limit(4, "ControlNets in one request")
    max_input_pixels: Annotated[Count, Field(le=89_000_000)] = _limit(
        64_000_000, "the largest input image, before it is resized"
    )
    max_input_side: Count = _limit(32_768, "an input image's largest width or height")
    max_request_size: Annotated[Size, Field(lt=1 << 31)] = Field(
        default_factory=lambda: 64 << 20, description="a request with its images (default: 64MiB)"
    )
    max_running_requests: Count = _limit(16, "requests that share the device")
    max_queued_requests: Count = _limit(64, "requests that wait behind those")
    max_other_calls: Count = _limit(
        256, "open calls beyond those, such as Compile or a slow reader"
    )
    max_compile_shapes: Count = _limit(32, "shapes, requests, profiles and kinds in one Compile")
    max_builds: Count = _limit(1, "builds that run at once")
    max_pending_builds: Count = _limit(64, "builds that run or wait")
    miss_build_seconds_per_hour: Count = _limit(1800, "building that only Generate asked for")
    max_open_checkpoints: Count = _limit(32, "models of model_dir that are kept open")
    max_engines: Count = _limit(256, "engines kept loaded")
    max_cached_prompts: Count = _limit(256, "embeddings kept, each of up to 75 tokens")
    exact_after_requests: Count = _limit(
        3, "requests before a shape gets its exact engine or a builder, or LoRAs are merged"
    )
    build_timeout_seconds: Count = _limit(3600, "when a build counts as hung")
    build_retry_seconds: Count = _limit(600, "the wait after a failed build, doubled each time")
    build_lease_seconds: Annotated[Count, Field(le=MAX_LEASE_SECONDS)] = _limit(
        30, "how soon another takes over the build of a replica that dies"
    )
    build_wait_seconds: Count = _limit(60, "with --build never: the wait for another to start")
    cache_timeout_seconds: Annotated[Count, Field(le=3600)] = _limit(5, "a call to the cache")
    warm_from_traffic_seconds: Count = _limit(60, "the time that a start gives to those shapes")
    demand_report_seconds: Annotated[Count, Field(le=3600)] = _limit(
        10, "the wait between reports of demand, and between a builder's looks at it"
    )
    heartbeat_seconds: Annotated[Count, Field(le=3600)] = _limit(10, "a stream's longest silence")
    drain_delay_seconds: Annotated[int, Field(ge=0, le=3600)] = _limit(
        0, "after SIGTERM: how long it is not ready, and still takes requests"
    )
    drain_seconds: Annotated[Count, Field(le=86_400)] = _limit(300, "then: the wait for those")

    @model_validator(mode="before")
    @classmethod
    def _with_what_model_dir_has(cls, given: dict[str, Any]) -> dict[str, Any]:
        """It replaces the demo, and a tree's LoRAs and embeddings are offered unless others are."""
        if not isinstance(root := given.get("model_dir"), str | Path) or not root:
            return given
        implied: dict[str, Any] = {"models": {}}
        if tree := ModelTree.at(Path(root).expanduser()):
            for setting, names in (("lora_dir", LORAS), ("embedding_dir", EMBEDDINGS)):
                implied[setting] = next(iter(tree.folders(names)), None)
        return implied | given

    @property
    def max_open_calls(self) -> int:
        return self.max_running_requests + self.max_queued_requests + self.max_other_calls

    def limits(self) -> dict[str, int]:
        others = "threads", *BudgetSettings.model_fields, *OffloadSettings.model_fields
        return {name: value for name, value in self if type(value) is int and name not in others}

    def of_model(self, name: str) -> ModelSettings:
        """With the server's settings for those that it leaves unset."""
        own = model_settings.in_full(self.models[name])
        shared = "safety_checker", "partial_loras", "preview_vae", "backend", "components"
        unset = (key for key in shared if getattr(own, key) in (None, ""))
        inherited = {key: getattr(self, key) for key in unset} | self.offloading_for(own)
        if problem := (whole := own.model_copy(update=inherited)).contradiction():
            raise InvalidArgumentError(f"for the model {name}, {problem}")
        return whole

    def read_hub_token(self) -> str | None:
        if self.hub_token_file:
            token = read_text(self.hub_token_file, "--hub-token-file").strip()
        elif self.hub_token:
            token = self.hub_token.get_secret_value()
        else:
            return None
        if not re.fullmatch(r"[!-~]+", token):
            raise InvalidArgumentError("the hub's token must be one word of ASCII: give it alone")
        return token

    def check_credentials(self) -> None:
        """Before models load, so that a bad file is reported at once."""
        if self.trusted_keys and not self.signing_key and self.build != "never":
            raise InvalidArgumentError(
                "with --trusted-keys, no replica would use this one's unsigned builds: "
                "add --signing-key, or --build never"
            )
        self.connect(self.cache or CACHE_ADDRESS, self.cache_timeout_seconds).close()
        self.read_hub_token()
        self.tls()
        self.rights()
        self.check_jobs()


def add_flags(parser: argparse.ArgumentParser) -> None:
    for key, meaning in _NAMED_FLAGS.items():
        parser.add_argument(_flag(key), action="append", metavar="NAME=SOURCE", help=meaning)
    parser.add_argument(
        "--model-setting",
        action="append",
        metavar="NAME.KEY=VALUE",
        help="a setting of one model, such as photo.variant=fp16 or photo.defaults.steps=30",
    )
    parser.add_argument("--config", metavar="FILE", help="a TOML file of settings")
    parser.add_argument(
        "--http",
        nargs="?",
        const=HTTP_ADDRESS,
        metavar="HOST:PORT",
        help="also serve the console and OpenAI's image API (with no address: %(const)s)",
    )
    settings.add_flags(parser, Settings)


def read_settings(
    given: argparse.Namespace,
    environment: Mapping[str, str],
    fixed: Mapping[str, object] | None = None,
) -> Settings:
    """`fixed` has the values that a command insists on."""
    file: settings.Layer = {}
    if config := given.config or environment.get("WARMKILN_CONFIG"):
        path = Path(config).expanduser()
        file = settings.from_file(Settings, path)
        for key in _NAMED_FLAGS.keys() & file.keys():
            file[key] = model_settings.from_tables(file[key][0], path, key), file[key][1]
        if isinstance(encoders := file.get("image_encoders", [None])[0], list):
            placed = [model_settings.beside(path, str(each), is_a_path=False) for each in encoders]
            file["image_encoders"] = placed, file["image_encoders"][1]
        if "warmup" in file:
            file["warmup"] = with_paths_beside(path, file["warmup"][0]), file["warmup"][1]
        if "callers" in file:
            file["callers"] = callers_in(path, file["callers"][0]), file["callers"][1]
    variables = settings.from_environment(Settings, "WARMKILN_", environment)
    flags = settings.from_flags(Settings, given)
    flags |= {name: (value, name) for name, value in (fixed or {}).items()}
    for key in _NAMED_FLAGS:
        if key in variables:
            text, origin = variables[key]
            pairs = filter(str.strip, text.split(","))
            variables[key] = model_settings.from_pairs(pairs, origin, key), origin
        if repeated := getattr(given, key.removesuffix("s")):
            flags[key] = model_settings.from_pairs(repeated, _flag(key), key), _flag(key)
    if given.model_setting:
        models = settings.resolve(Settings, file, variables, flags).models
        flags["models"] = (
            model_settings.with_changes(models, given.model_setting),
            "--model-setting",
        )
    chosen = settings.resolve(Settings, file, variables, flags)
    chosen.check_credentials()
    return chosen


def _flag(key: str) -> str:
    return f"--{key.removesuffix('s').replace('_', '-')}"
