"""Shape traces, which run a pipeline and so are slow. They last for as long as their models do."""

import threading
from collections.abc import Container

from cachetools import LRUCache

from warmkiln_service.models.parts import Part
from warmkiln_service.pipeline.call import Call
from warmkiln_service.pipeline.job import RequestShape
from warmkiln_service.pipeline.model import Model
from warmkiln_service.pipeline.tracing.shape_trace import trace_shapes

REMEMBERED_SHAPES = 1024


class ShapeTraces:
    """Any thread may call it."""

    def __init__(self) -> None:
        self._calls: LRUCache[RequestShape, list[Call]] = LRUCache(REMEMBERED_SHAPES)
        self._lock = threading.Lock()

    def of(self, request_shape: RequestShape) -> list[Call]:
        with self._lock:
            calls = self._calls.get(request_shape)
        if calls is None:
            calls = trace_shapes(request_shape)
            with self._lock:
                self._calls[request_shape] = calls
        return calls

    def keep_only(self, parts: Container[tuple[Model, Part]]) -> None:
        """A trace would keep a model that has been closed, and its files, in memory."""
        with self._lock:
            for request_shape, calls in list(self._calls.items()):
                if any((each.model, each.part) not in parts for each in calls):
                    del self._calls[request_shape]
