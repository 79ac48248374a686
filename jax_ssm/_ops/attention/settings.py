"""What is static about a call."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Settings:
    """Each dtype is what that input counts as once its `Affine` is applied, or None if the call lacks it."""

    q_dtype: np.dtype | None = None
    k_dtype: np.dtype | None = None
    v_dtype: np.dtype | None = None
    ring: bool = False
    interleaved: bool = False
    rope_scale: float = 1.0
    scale: float = 1.0
    window: int | None = None
    softcap: float | None = None
    beam_width: int = 1
    return_weights: bool = False
