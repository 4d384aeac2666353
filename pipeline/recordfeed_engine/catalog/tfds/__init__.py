"""Folders written by TensorFlow Datasets: their splits, shards and declared features."""
