"""Chooses records, by their places or by what they hold."""
