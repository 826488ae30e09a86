"""Graph fusion rules."""
