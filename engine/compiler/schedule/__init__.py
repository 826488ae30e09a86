"""Stream assignment, memory assignment and task generation. The results are side tables on the final graph."""
