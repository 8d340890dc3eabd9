"""The weights of step 0: stored or fresh, with an adapter and added tokens."""
