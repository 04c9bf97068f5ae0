"""The softmax function in NumPy. Verification avoids `scipy.special`, which takes 0.2 s to import."""

import numpy as np

from voxkin.arrays import Float32


def compute_softmax(logits: Float32, axis: int = -1) -> Float32:
    """Return exp(logits), normalized to a sum of 1 along `axis`."""
    exponentials: Float32 = np.exp(logits - logits.max(axis, keepdims=True))
    exponentials /= exponentials.sum(axis, keepdims=True)
    return exponentials


def compute_log_softmax(logits: Float32, axis: int = -1) -> Float32:
    """Return the logarithm of `compute_softmax`, without underflow."""
    shifted: Float32 = logits - logits.max(axis, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis, keepdims=True))
    return shifted
