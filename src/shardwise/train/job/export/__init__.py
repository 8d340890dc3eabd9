"""What a run leaves for its user: the model, the adapter and the picture."""
