"""The SB3 models. Only this package reads or writes their attributes."""
