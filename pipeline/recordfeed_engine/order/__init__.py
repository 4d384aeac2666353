"""The order of records, and positions in it. It deals in references, and does no I/O."""
