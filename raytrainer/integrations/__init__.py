"""Adapters to other libraries' models."""
