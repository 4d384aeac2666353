"""Writes streams as snapshots, and keeps those under names."""
