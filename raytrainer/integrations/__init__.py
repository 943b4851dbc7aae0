"""Adapters for the models of other libraries, such as Hugging Face's."""
