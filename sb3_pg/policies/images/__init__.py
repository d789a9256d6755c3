"""Convolutional features extractors: one for images of any size, and the reuse of their activations."""
