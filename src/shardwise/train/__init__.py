"""The trainer. A run's numbers are a function of its options, never of its layout."""
