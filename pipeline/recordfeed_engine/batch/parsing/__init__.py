"""Example and SequenceExample records to tensors."""
