"""Emulated device memory."""
