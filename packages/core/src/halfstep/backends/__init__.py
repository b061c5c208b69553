"""The parts from which a backend is built."""

from halfstep._bf16.kernels import Bf16Kernels
from halfstep._loss.rows import cross_entropy_rows
from halfstep._protocols import GradientSlot, GraphRecorder, Reducer
from halfstep.backends._eager import EagerBackend
from halfstep.backends._process_group import ProcessGroupCollectives
from halfstep.backends._reducers import MeanReducer, SoloReducer
from halfstep.backends._repair import Repair
from halfstep.backends._scalers import DynamicScaler, NullScaler

__all__ = [
    "Bf16Kernels",
    "DynamicScaler",
    "EagerBackend",
    "GradientSlot",
    "GraphRecorder",
    "MeanReducer",
    "NullScaler",
    "ProcessGroupCollectives",
    "Reducer",
    "Repair",
    "SoloReducer",
    "cross_entropy_rows",
]
