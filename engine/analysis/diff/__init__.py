"""Comparison of two graphs."""
