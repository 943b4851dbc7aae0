"""Adapts the models of other libraries to raytrainer."""
