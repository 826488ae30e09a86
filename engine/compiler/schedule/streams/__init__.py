"""Stream assignment and synchronization events."""
