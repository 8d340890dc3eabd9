"""Who is told of a run's steps: the console, the metrics file, trackers and callbacks."""
