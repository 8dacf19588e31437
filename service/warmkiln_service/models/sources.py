"""From what the operator wrote for a model to a diffusers folder on this machine."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download

from warmkiln.errors import FailedPreconditionError, NotFoundError, quoted, suggestion
from warmkiln_service.models import folder
from warmkiln_service.models.random_weights import ARCHITECTURES, random_folder

DEMO_FOLDER = Path(__file__).with_name("demo")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Source:
    folder: Path
    mutable: bool  # whether someone may change its files while they are being served


def locate(source: str, store: Path, parts: Iterable[str]) -> Source:
    """`parts` names the subfolders worth downloading, and `store` keeps generated models."""
    if source == "demo":
        return Source(DEMO_FOLDER, mutable=True)
    if source.startswith("random:"):
        if source not in ARCHITECTURES:
            raise NotFoundError(f"no model {quoted(source)}; {suggestion(source, ARCHITECTURES)}")
        return Source(random_folder(source, store, DEMO_FOLDER / "tokenizer"), mutable=False)
    path = Path(source).expanduser()
    if path.is_file():
        raise FailedPreconditionError(
            f"{path} is a file: give a diffusers folder (the one that holds {folder.INDEX_FILE}). "
            "diffusers' from_single_file and save_pretrained convert a single-file checkpoint"
        )
    if path.is_dir():
        if not (path / folder.INDEX_FILE).exists():
            raise FailedPreconditionError(
                f"{path} has no {folder.INDEX_FILE}: give the top folder of a diffusers model"
            )
        return Source(path, mutable=True)
    if _HUB_ID.fullmatch(source):
        return Source(_download(source, set(parts)), mutable=False)
    raise NotFoundError(
        f"the folder {quoted(source, 300)} does not exist: "
        "give a diffusers folder, a hub id such as owner/name, or demo"
    )


def _download(repository: str, parts: set[str]) -> Path:
    """Fetch one copy of each part's weights. A repository often holds four or more."""

    def fetch(patterns: list[str], revision: str | None = None) -> Path:
        try:
            return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns))
        except Exception as error:  # the hub's errors, and its HTTP library's, share no base
            raise NotFoundError(
                f"{repository} is not a folder here, and the hub did not supply it "
                f"({type(error).__name__}: {' '.join(str(error).split())[:160]}). "
                "Check the name and the network; a private model needs HF_TOKEN"
            ) from error

    texts = [f"{part}/*.{ending}" for part in sorted(parts) for ending in ("json", "txt")]
    snapshot = fetch([folder.INDEX_FILE, *texts])
    for part in sorted(part for part in parts if (snapshot / part / "config.json").exists()):
        for ending in folder.WEIGHT_ENDINGS:
            if not folder.find_weights(snapshot / part):
                fetch([f"{part}/{stem}{ending}" for stem in folder.WEIGHT_STEMS], snapshot.name)
        if (first := folder.find_weights(snapshot / part)) and first.suffix == ".json":
            shards = set(folder.read_json(first).get("weight_map", {}).values())
            fetch([f"{part}/{shard}" for shard in shards], snapshot.name)
    return snapshot
