"""Building envs and models from a configuration, and training, evaluating and saving them."""
