"""Conversion of the engine's records to the data of charts, tables and graphs."""
