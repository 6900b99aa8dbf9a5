"""The kinds of NumPy arrays that the kernels take. This file is plain Python."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Ints = NDArray[np.int64]
Words = NDArray[np.uint64]
Lengths = Ints | NDArray[np.uint32]
PartitionIds = NDArray[np.unsignedinteger[Any]]
