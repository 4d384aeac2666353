"""Tensors and features in memory, and their protobuf and JSON spellings."""
