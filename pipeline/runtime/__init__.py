"""What every stage stands on: errors, limits, memory, threads and tasks."""
