"""Process groups and collectives, on plain local tensors."""
