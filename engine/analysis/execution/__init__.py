"""Runs with seeded inputs, dumps, preprocessing, several ranks or many requests."""
