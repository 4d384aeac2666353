"""From serialized records to a finished message: selecting, parsing, decoding and encoding."""
