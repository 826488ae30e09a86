"""Passes that select each node's engine, dtype and formats."""
