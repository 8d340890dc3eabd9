"""How long a step takes: what a device and its links sustain, and what a layout asks of them."""
