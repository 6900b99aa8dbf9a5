"""The rules of weights. No I/O."""

from shuffled.registry.kinds.weights.handlers import WeightsHandlers
from shuffled.registry.kinds.weights.state import SeriesState, TensorsState, VersionState

__all__ = ["SeriesState", "TensorsState", "VersionState", "WeightsHandlers"]
