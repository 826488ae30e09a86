"""Execution of a dynamic model's execute graph."""
