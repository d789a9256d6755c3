"""Loading a saved run, to play it or to measure it."""
