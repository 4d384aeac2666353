"""What a sample of the records holds, and the feature specs that follow from it."""
