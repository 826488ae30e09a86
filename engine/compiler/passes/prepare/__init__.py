"""Passes that resolve shapes, fold constants and normalize control flow."""
