"""What a run is given: its model, its tokenizer and its data, looked up and checked."""
