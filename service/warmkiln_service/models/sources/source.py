"""From what the operator wrote for a model, a VAE or a ControlNet to files on this machine."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from warmkiln.errors import FailedPreconditionError, NotFoundError, quoted, suggestion
from warmkiln_service.models.formats import folder, tensor_files
from warmkiln_service.models.random.checkpoints import ARCHITECTURES, random_folder
from warmkiln_service.models.sources.hub import HUB_ID, Hub, Repository

DEMO_FOLDER = Path(__file__).parent.with_name("demo")
MODEL_CARD = "README.md"
ELSEWHERE = "parts elsewhere"  # a key that is added to a modular index


@dataclass(frozen=True)
class Source:
    """A diffusers folder, a part's folder, or a single file."""

    path: Path
    mutable: bool  # whether someone may change its files while they are being served
    variant: str = ""
    repository: Repository | None = None
    elsewhere: Mapping[str, "Source"] = field(default_factory=dict)  # parts that are not inside
    weights: "Source | None" = None  # for a part: a file in place of its own
    # For a tokenizer or a scheduler: files that count as its folder's where that lacks them, and
    # arguments of its class.
    texts: Mapping[str, str] = field(default_factory=dict)
    options: Mapping[str, object] = field(default_factory=dict)

    @property
    def place(self) -> object:
        """For messages."""
        return self.repository.name if self.repository else self.path

    def part(self, name: str) -> "Source":
        inside = Source(self.path / name, self.mutable, self.variant, self.repository)
        return self.elsewhere.get(name, inside)

    def fetched(self, with_weights: bool) -> Path:
        """A part's folder, with what the hub has for it."""
        if self.repository:
            self.repository.fetch_part(self.path, self.variant, with_weights and not self.weights)
        return self.path

    def index(self) -> dict[str, object]:
        if not (self.path / folder.INDEX_FILE).exists():
            if (self.path / folder.MODULAR_INDEX_FILE).exists():
                return _as_classic(folder.read_json(self.path / folder.MODULAR_INDEX_FILE))
            for file in sorted(self.path.glob("*.safetensors")):
                tensor_files.refuse_lora(self.path, tensor_files.check(file) or ())
            raise FailedPreconditionError(
                f"{self.place} has no {folder.INDEX_FILE}: "
                "give the top folder of a diffusers model, or a single file"
            )
        return folder.read_json(self.path / folder.INDEX_FILE)


def _as_classic(index: Mapping[str, object]) -> dict[str, object]:
    """A modular index has a third entry for each part, which says where it is."""
    plain = dict(index)
    elsewhere = {}
    for part, entry in index.items():
        match entry:
            case [library, name, dict(spec)]:
                home = spec.get("pretrained_model_name_or_path") or spec.get("repo") or ""
                plain[part] = [library, name] if name else home and spec.get("type_hint")
                inner = str(spec.get("subfolder") or "")
                if plain[part] and ".." not in inner and not inner.startswith("/"):
                    elsewhere[part] = str(home), inner, str(spec.get("revision") or "")
    return plain | {ELSEWHERE: elsewhere}


def locate(source: str, store: Path, hub: Hub, revision: str = "", variant: str = "") -> Source:
    """`store` keeps generated models. Of a repository, only the index is downloaded so far."""
    path = Path(source).expanduser()
    on_hub = HUB_ID.fullmatch(source)
    if source.startswith("random:"):
        if source not in ARCHITECTURES:
            raise NotFoundError(f"no model {quoted(source)}; {suggestion(source, ARCHITECTURES)}")
        found = Source(random_folder(source, store, DEMO_FOLDER / "tokenizer"), False, variant)
    elif source == "demo" or path.exists():
        found = Source(DEMO_FOLDER if source == "demo" else path, True, variant)
    elif on_hub and not on_hub["repository"].endswith(tensor_files.ENDINGS):
        name = on_hub["repository"]
        inner = on_hub["file"] or ""
        wanted = (
            [inner, f"{inner}/config.json", f"{inner}/tokenizer_config.json"]
            if inner
            else [folder.INDEX_FILE, folder.MODULAR_INDEX_FILE, MODEL_CARD]
        )
        snapshot = hub.fetch(name, revision or on_hub["revision"], [*wanted, "config.json"])
        if not (snapshot / inner).exists():
            raise NotFoundError(f"{name} has no {quoted(inner, 300)}: check the name")
        return Source(snapshot / inner, False, variant, Repository(hub, name, snapshot))
    else:
        raise NotFoundError(
            f"{quoted(source, 300)} does not exist: "
            "give a diffusers folder, a single file, a hub id such as owner/name, or demo"
        )
    if revision:
        raise FailedPreconditionError(f"only a hub id has a revision, and {source} is not one")
    return found
