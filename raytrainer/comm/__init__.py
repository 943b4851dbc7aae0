"""Collectives among one generation's workers."""
