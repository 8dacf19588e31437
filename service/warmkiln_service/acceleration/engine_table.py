"""The engine for each watched call: one that is loaded, cached, or being built."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError, Future, wait
from dataclasses import dataclass, field, replace

import torch

from warmkiln.errors import WarmkilnError
from warmkiln_hosting.error_text import headline
from warmkiln_service.acceleration.checking import SeenCall
from warmkiln_service.acceleration.hooks import is_offloaded
from warmkiln_service.acceleration.refusals import EagerError
from warmkiln_service.acceleration.session import EngineSession, open_backend
from warmkiln_service.acceleration.specs import CallSpec, CallSpecs, Reach, Sighting
from warmkiln_service.config.settings import Settings
from warmkiln_service.engines.entries import EngineOutcome, EngineUse
from warmkiln_service.engines.keys.code_digests import PlanCode

MAX_FORMS = 32  # for one class of module. More would mean an argument that changes at every step.


@dataclass
class _TableEntry:
    label: str = ""
    engine: Future[EngineUse[CallSpec]] | None = None  # None if no server has built it
    refusal: EagerError | None = None
    made_at: float = field(default_factory=time.monotonic)
    was_used: bool = False


class EngineTable:
    def __init__(self, settings: Settings, waits: bool, warn: Callable[[str], None]) -> None:
        self._settings = settings
        self._waits = waits
        self._warn = warn
        self._code = PlanCode()
        self._specs: dict[torch.device, CallSpecs] = {}
        self._entries: dict[Hashable, _TableEntry] = {}
        self._forms: set[Hashable] = set()
        self._forms_by_class = Counter[type]()
        self._lock = threading.RLock()
        open_backend(torch.device("cpu"), settings)  # a bad option is refused at once
        self._session = EngineSession(settings)

    def for_call(self, seen: Sighting) -> EngineUse[CallSpec]:
        """Raises EagerError if there is none yet."""
        form = seen.layers.digest, seen.keyed_form, seen.device, seen.takes_factors
        with self._lock:
            self._count(form, type(seen.target.module))
            for reach in seen.reaches:
                key = form, reach, seen.keyed_sizes(reach)
                if key not in self._entries or self._may_retry(self._entries[key]):
                    self._entries[key] = self._start(seen, reach)
                entry = self._entries[key]
                use = self._use_of(entry)
                if use and use.plan and use.plan.loaded.takes(seen.sizes):
                    was_used, entry.was_used = entry.was_used, True
                    return replace(use, outcome=EngineOutcome.LOADED) if was_used else use
        raise AssertionError("an exact plan takes the sizes in its key")

    def wait(self) -> None:
        entries = list(self._entries.values())
        wait([each.engine for each in entries if each.engine])
        for entry in entries:
            try:
                self._use_of(entry)
            except EagerError as refusal:
                self._warn(refusal.cause)

    def close(self) -> list[str]:
        """Gives the names of the builds that it has dropped."""
        entries = list(self._entries.values())
        dropped = [each.label for each in entries if each.engine and not each.engine.done()]
        self._session.close()
        self._entries.clear()
        return list(dict.fromkeys(dropped))

    def _count(self, form: Hashable, kind: type) -> None:
        if form not in self._forms:
            if self._forms_by_class[kind] == MAX_FORMS:
                raise EagerError(f"it has been called in over {MAX_FORMS} ways, each with its plan")
            self._forms_by_class[kind] += 1
            self._forms.add(form)

    def _may_retry(self, entry: _TableEntry) -> bool:
        """After a failed build, or one that nobody else did, or that was over the budget."""
        is_old = time.monotonic() - entry.made_at > self._settings.build_retry_seconds
        return is_old and entry.engine is not None and entry.refusal is not None

    def _start(self, seen: Sighting, reach: Reach) -> _TableEntry:
        try:
            spec = self._specs_for(seen.device).of(seen, reach)
        except EagerError as refusal:
            return _TableEntry(refusal=refusal)
        sample = SeenCall(seen.inputs, seen.weights)
        found = self._session.find(spec, sample)
        for each in found.warnings:
            self._warn(each)
        if isinstance(found, EngineUse):
            ready: Future[EngineUse[CallSpec]] = Future()
            ready.set_result(found)
            return _TableEntry(spec.label, ready)
        if reach == "server":
            return _TableEntry()
        sample.keep(is_offloaded(seen.target.part))
        return _TableEntry(spec.label, self._session.build(found, sample, self._waits))

    def _use_of(self, entry: _TableEntry) -> EngineUse[CallSpec] | None:
        if entry.refusal:
            raise EagerError(entry.refusal.cause)
        if not entry.engine:
            return None
        if not (self._waits or entry.engine.done()):
            raise EagerError("its engine is being built in the background", is_quiet=True)
        try:
            use = entry.engine.result()
        except CancelledError:
            raise EagerError("its build was dropped", is_quiet=True) from None
        except WarmkilnError as error:
            entry.refusal = EagerError(f"it has no engine: {_summary(error)}")
            entry.made_at = time.monotonic()
            raise EagerError(entry.refusal.cause) from None
        for each in use.warnings:
            self._warn(each)
        return use

    def _specs_for(self, device: torch.device) -> CallSpecs:
        if device not in self._specs:
            if device.type not in ("cpu", "cuda", "xpu"):
                raise EagerError(f"there are no engines for the device {device.type}")
            backend = open_backend(device, self._settings)
            if reason := backend.availability().cannot_load:
                raise EagerError(reason)
            self._specs[device] = CallSpecs(self._settings, backend, self._code)
        return self._specs[device]


def _summary(error: WarmkilnError) -> str:
    """With the last line of a build's log, which has the cause."""
    lines = [each for each in str(error).splitlines() if not each.startswith("It is tried again")]
    return f"{headline(error)} ({lines[-1]})" if lines[1:] else headline(error)
