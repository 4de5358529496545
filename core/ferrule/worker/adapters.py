"""Which adapter each row of the batch has, and each slot of the model."""

import numpy as np

from ferrule.backend import Ints


def arrange(slots: Ints, num_slots: int) -> tuple[Ints, Ints, Ints]:
    """The fields of `Adapters`."""
    keys = (slots % (num_slots + 1)).astype(np.int16)  # which numpy sorts in linear time
    order = keys.argsort(kind="stable").astype(np.int32)
    return slots, order, keys[order].searchsorted(np.arange(num_slots + 1)).astype(np.int32)
