"""Reads the trainer's settings from files, mappings and flags, and writes them as YAML."""
