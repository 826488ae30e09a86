"""Memory assignment for features and weights."""
