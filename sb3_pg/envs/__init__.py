"""Spaces, action masks, and adapters for the kinds of env that the algorithms accept."""

from sb3_pg.envs.composite.observations import FlatDictObservation
from sb3_pg.envs.vector import VectorEnvAdapter

__all__ = ["FlatDictObservation", "VectorEnvAdapter"]
