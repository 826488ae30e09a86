"""Generation of the task list."""
