"""The record order, and positions in it. No I/O happens here."""
