"""Decides when a run stops, validates, saves or regroups its workers."""
