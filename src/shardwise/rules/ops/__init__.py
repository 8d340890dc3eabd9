"""The declarations, by kind of op."""
