"""A log-likelihood ratio in words."""

import math

# The lowest likelihood ratio of each term. The ENFSI guideline's scale continues to "extremely strong", but
# no calibration set here has enough speakers to support more than "strong".
VERBAL_SCALE = ((1000, "strong"), (100, "moderately strong"), (10, "moderate"), (2, "weak"))


def describe_llr(llr: float) -> str:
    """Return, for example, 'moderate support for the same speaker'. `llr` is a natural logarithm."""
    hypothesis = "the same speaker" if llr > 0 else "different speakers"
    for min_ratio, term in VERBAL_SCALE:
        if abs(llr) >= math.log(min_ratio):
            return f"{term} support for {hypothesis}"
    return "no support for either"
