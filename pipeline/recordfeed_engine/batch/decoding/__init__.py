"""Stored values to finished ones: arrays and images from strings, lookups and casts."""
