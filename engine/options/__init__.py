"""Compile options: their declarations, their syntax, ATC commands and option files."""
