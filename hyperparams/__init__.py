"""RL Zoo hyperparameter files, shipped as ``sb3_pg.hyperparams``."""
