"""Comparing the trainer with transformers on a shrunken model, before a run and in `check`."""
