"""The settings that say what lives on which device. Importing this does not import torch."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, TypeAdapter

from warmkiln.errors import quoted, suggestion
from warmkiln_hosting.settings import Size
from warmkiln_service.config.forms import Names, as_table

Mode = Literal["none", "model", "sequential", "group", "balanced"]
Strategy = Literal["auto", "balanced", "balanced_low_0", "sequential"]
Storage = Literal["fp8", "fp8_e5m2", "bf16", "fp16"]
DISK = "disk"
MAX_MAP_ENTRIES = 4096
_DEVICE = re.compile(r"cpu|(cuda|xpu):(0|[1-9][0-9]?)")
_FRACTION = re.compile(r"([0-9]{0,9}\.?[0-9]{1,9}) ?(%?)")


def _amount(value: object) -> float | int:
    """A float is a fraction, and an int is bytes."""
    if found := _FRACTION.fullmatch(str(value).strip()):
        fraction = float(found[1]) / (100 if found[2] else 1)
        if fraction <= 1:
            return fraction
    try:
        return int(TypeAdapter(Size).validate_python(value))
    except ValueError:
        raise ValueError(
            f"{quoted(str(value))} is neither a fraction, such as 0.7 or 70%, "
            "nor a size, such as 6GiB"
        ) from None


def _device(name: object, others: tuple[str, ...] = ()) -> str:
    """As in accelerate, a number is a CUDA GPU."""
    text = str(name).strip()
    text = f"cuda:{text}" if text.isdigit() else f"{text}:0" if text in ("cuda", "xpu") else text
    if not (_DEVICE.fullmatch(text) or text in others):
        known = ", ".join(["cpu", "cuda:N", "xpu:N", *others])
        raise ValueError(f"{quoted(str(name))} is no device: use one of {known}")
    return text


def _by_device(table: dict[str, float | int]) -> dict[str, float | int]:
    named = {_device(name): amount for name, amount in table.items()}
    if len(named) < len(table):
        raise ValueError("name each device once")
    return named


def _flattened(table: Mapping[str, Any], path: str = "") -> Iterator[tuple[str, str]]:
    """TOML reads a module's path as nested tables, unless it is in quotes."""
    for name, value in table.items():
        inner = f"{path}.{name}".strip(".")
        if isinstance(value, dict):
            yield from _flattened(value, inner)
        else:
            yield inner, _device(value, (DISK,))


def _device_map(value: object) -> object:
    if isinstance(value, str) and "=" not in value:
        if value not in get_args(Strategy):
            advice = suggestion(value, get_args(Strategy))
            raise ValueError(f"{quoted(value)} is no strategy; {advice} Or write MODULE=DEVICE")
        return value
    if not isinstance(table := as_table(value, "MODULE=DEVICE"), dict):
        return table
    entries = list(_flattened(table))
    if not 1 <= len(dict(entries)) == len(entries) <= MAX_MAP_ENTRIES:
        raise ValueError(f"name 1 to {MAX_MAP_ENTRIES} modules, each once")
    return dict(entries)


Amount = Annotated[float | int, BeforeValidator(_amount)]
Amounts = Annotated[
    dict[str, Amount],
    BeforeValidator(lambda value: as_table(value, "DEVICE=SIZE")),
    AfterValidator(_by_device),
]


def _names(meaning: str) -> Any:
    return Field(default_factory=tuple, description=f"{meaning}, with commas between")


class OffloadSettings(BaseModel, frozen=True):
    """A model has the server's, but for those that it sets."""

    offload: Mode = Field(default="none", description="none, model, sequential, group or balanced")
    device_map: Annotated[Strategy | dict[str, str] | None, BeforeValidator(_device_map)] = Field(
        default=None,
        description="in place of --offload: auto, balanced, balanced_low_0, sequential, "
        "or MODULE=DEVICE with commas between",
    )
    always_offload: Names = _names("components that leave the device after their turn")
    never_offload: Names = _names("components that stay on the device")
    non_blocking: bool = Field(default=False, description="copy to a GPU from pinned memory")
    group_size: Size = Field(
        default_factory=lambda: 256 << 20,
        description="the most that moves as one block (default: 256MiB)",
    )
    no_split_classes: Names = _names("classes of modules that stay in one block")
    preload_classes: Names = _names("classes of modules that use their children's weights")
    offload_buffers: bool = Field(default=False, description="move layers' buffers too")
    storage: Annotated[
        dict[str, Storage], BeforeValidator(lambda value: as_table(value, "COMPONENT=TYPE"))
    ] = Field(
        default_factory=dict,
        description="lossy: COMPONENT=TYPE to keep weights in fp8, fp8_e5m2, bf16 or fp16",
    )

    def contradiction(self) -> str:
        if both := sorted({*self.always_offload} & {*self.never_offload}):
            return f"{quoted(both[0])} is in always_offload and never_offload: keep one"
        offloads = self.offload != "none" or self.always_offload or self.never_offload
        if self.device_map and offloads:
            return "device_map places every module: leave out offload and its two lists"
        return ""

    def offloading_for(self, own: "OffloadSettings") -> dict[str, Any]:
        """What `own` takes from these. Its choice of a way to place replaces the whole of ours."""
        given = set(own.model_fields_set)
        if "device_map" in given:
            given |= {"offload", "always_offload", "never_offload"}
        if given & {"offload", "always_offload", "never_offload"}:
            given.add("device_map")
        return {
            name: getattr(self, name) for name in OffloadSettings.model_fields if name not in given
        }


class BudgetSettings(BaseModel, frozen=True):
    memory_budget: Amount | None = Field(
        default=None,
        description="the device's memory for weights, engines, calls and builds: a size, or a "
        "fraction of what is free (default: 0.9)",
    )
    max_memory: Amounts = Field(
        default_factory=dict,
        description="the same for each device, with cpu for RAM: DEVICE=SIZE with commas between",
    )
    low_watermark: Amount | None = Field(
        default=None, description="balanced: what idle components may keep (default: 0.2)"
    )
    high_watermark: Amount = Field(
        default=0.7, description="balanced: what a component may fill, of the budget or as a size"
    )
