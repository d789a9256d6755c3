"""Comparing several methods over several seeds."""
