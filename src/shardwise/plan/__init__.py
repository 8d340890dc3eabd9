"""Knowing before a run: layout search, completion from a few marks, and a rehearsal."""
