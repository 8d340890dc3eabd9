"""All around the steps of a run: launch, folder, signals, display, saving and export."""
