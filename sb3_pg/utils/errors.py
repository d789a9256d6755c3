"""Exception types that callers distinguish."""


class DivergenceError(ValueError):
    """An update produced a non-finite loss, gradient or parameter. The parameters are those before the update."""
