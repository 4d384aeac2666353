"""Turns values into Examples, and records into a set of TFRecord shards."""
