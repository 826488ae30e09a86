"""Execution of a static model's task list."""
