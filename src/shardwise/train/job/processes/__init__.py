"""A run's processes: those that we start, and those that torchrun has started."""
