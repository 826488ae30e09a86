"""Tensor and image files."""
