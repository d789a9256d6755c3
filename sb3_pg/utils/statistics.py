"""Confidence intervals."""

from scipy.special import stdtrit


def compute_t_quantile(sample_count: int) -> float:
    """The half-width of a mean's 95% Student's t interval, in standard errors."""
    return float(stdtrit(sample_count - 1, 0.975))
