"""Passes that fuse ops into one kernel through the unified buffer."""
