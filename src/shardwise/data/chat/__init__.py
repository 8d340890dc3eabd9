"""From samples to tokens: chat templates and loss masks."""
