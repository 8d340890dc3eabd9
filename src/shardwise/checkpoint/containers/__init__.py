"""File types that hold named tensors or files. They know nothing of models."""
