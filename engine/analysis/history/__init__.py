"""Queries across the stages of a compilation."""
