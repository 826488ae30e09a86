"""Presenters for the graph canvas: they fold, color and lay out a comparison of two graphs."""
