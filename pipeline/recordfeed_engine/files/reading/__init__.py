"""Stored bytes to checked records."""
