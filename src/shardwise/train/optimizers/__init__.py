"""The optimizers. Their state lies exactly like their parameters, so any layout can resume it."""
