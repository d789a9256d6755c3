"""Estimation: from a ``Rollout`` to a ``Batch``, and from that to the weight of each step."""
