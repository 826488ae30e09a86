"""Open models, and the background work on them."""
