"""One set of weights for all the models that have the same text encoder or VAE."""

from dataclasses import replace
from weakref import WeakValueDictionary

from warmkiln_service.models.parts import Part
from warmkiln_service.models.weights import Weights


class SharedWeights:
    """A replica has one, and loads one model at a time."""

    def __init__(self) -> None:
        self._held: WeakValueDictionary[object, Weights] = WeakValueDictionary()

    def of(self, part: Part) -> Part:
        """The same part, with the weights of an equal one if a model has that."""
        if not (own := part.weights):
            return part
        key = type(part.value), part.hash, tuple(own.packings.items())
        weights = self._held.setdefault(key, own)
        return part if weights is own else replace(part, value=weights.meta_module, weights=weights)
