"""Splits sequences over context peers. The transformers integration applies this to models."""
