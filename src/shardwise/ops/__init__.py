"""The kernels: one folder per op, holding its API and one module per back end."""
