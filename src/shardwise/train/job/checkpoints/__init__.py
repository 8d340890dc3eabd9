"""Saving a run and restoring it, on any layout."""
