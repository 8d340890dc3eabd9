"""One module for each format. A format describes where tensors lie; the engine moves them."""
