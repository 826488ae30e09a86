"""Numerical errors: their size, their cause and their fix."""
