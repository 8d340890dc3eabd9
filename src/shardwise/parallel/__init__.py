"""The parallel degrees, their meshes, and one module for each kind of parallelism."""
