"""Files, reader pool, shuffle buffer, parser, batches. Knows nothing of the web layer."""
