"""Summarizing and plotting the periodic evaluations of many runs."""
