"""Judging a run: its inputs, its tensors and its verdict."""
