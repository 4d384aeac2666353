"""Reads images, tables and records for `recordfeed convert`."""
