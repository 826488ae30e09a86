"""Readers and writers of CANN's file formats."""
