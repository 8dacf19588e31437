"""Downloads from the Hugging Face hub: one copy of the weights, and never any code."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import snapshot_download

from warmkiln.errors import NotFoundError
from warmkiln_hosting.error_text import gist
from warmkiln_service.models.formats import folder

log = logging.getLogger(__name__)

_NAME = r"\w[\w.-]*"
HUB_ID = re.compile(
    rf"(?P<repository>{_NAME}/{_NAME})(?:/(?P<file>{_NAME}(?:/{_NAME})*))?"
    rf"(?:@(?P<revision>{_NAME}(?:/{_NAME})*))?",
    re.ASCII,
)


@dataclass(frozen=True)
class Hub:
    token: str | None = field(default=None, repr=False)  # None: the library's own, or HF_TOKEN
    offline: bool = False

    def fetch(self, repository: str, revision: str | None, patterns: Iterable[str]) -> Path:
        """The folder of a snapshot, which has those of the files that exist."""
        try:
            return Path(
                snapshot_download(
                    repository,
                    revision=revision,
                    allow_patterns=list(patterns),
                    token=self.token,
                    local_files_only=self.offline,
                )
            )
        except Exception as error:  # the hub's errors, and its HTTP library's, share no base
            if self.offline:
                raise NotFoundError(
                    f"{repository} is not a folder here, and has not been downloaded: "
                    "run `warmkiln fetch` where the hub can be reached, and copy its HF_HOME"
                ) from error
            raise NotFoundError(
                f"{repository} is not a folder here, and the hub did not supply it "
                f"({type(error).__name__}: {gist(error)}). "
                "Check the name, the revision and the network; a private model needs HF_TOKEN"
            ) from error


@dataclass(frozen=True)
class Repository:
    hub: Hub
    name: str
    snapshot: Path  # named for its commit, so that all files come from one

    def fetch_part(self, part: Path, variant: str, with_weights: bool) -> None:
        def fetch(names: Iterable[str]) -> None:
            patterns = (str((part / name).relative_to(self.snapshot)) for name in names)
            self.hub.fetch(self.name, self.snapshot.name, patterns)

        fetch(folder.SMALL_FILES)
        if not with_weights:
            return
        # Another variant may be here already, so the best is asked for until one is present.
        for names in folder.weight_names(variant):
            if not any((part / name).is_file() for name in names):
                fetch(names)
            if any((part / name).is_file() for name in names):
                break
        if (first := folder.find_weights(part, variant)) and first.suffix == ".json":
            fetch(folder.shards_of(first))
        log.info("have %s of %s", part.relative_to(self.snapshot), self.name)
