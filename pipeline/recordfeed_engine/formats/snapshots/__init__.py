"""Reads and writes tf.data snapshots."""
