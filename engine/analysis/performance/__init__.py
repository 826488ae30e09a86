"""Where the time goes, and what would reduce it."""
