"""The search for the layouts that fit, and for what to change when none does."""
