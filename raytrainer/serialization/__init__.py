"""Pickle-free encodings of tensors and nested state. `checkpoint` arranges them into files."""
