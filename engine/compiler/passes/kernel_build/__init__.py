"""Passes that order, tile and build the kernels."""
