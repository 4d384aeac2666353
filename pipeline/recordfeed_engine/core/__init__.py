"""What every stage stands on: errors, limits, memory, threads, compiled kernels and tensors."""
