"""Hyperparameter optimization with Optuna."""
