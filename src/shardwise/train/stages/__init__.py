"""One rank's part of the model, and a micro-batch's way through it to the loss."""
