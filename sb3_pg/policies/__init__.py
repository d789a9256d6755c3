"""The policy network, and how actions are sampled from it."""
