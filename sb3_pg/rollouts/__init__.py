"""Collection: from an env and a policy to a ``Rollout``."""
