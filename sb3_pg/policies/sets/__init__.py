"""``SetPolicy``, whose observation is a set of items and whose action selects one of them."""
