"""Pickle-free encodings of tensors and nested state, which the `checkpoint` package stores."""
