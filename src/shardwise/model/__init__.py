"""What a transformers model is made of, found by asking the model and checked against it."""
