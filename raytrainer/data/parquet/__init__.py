"""Provides a map-style dataset over Parquet files, and encodes predictions as Arrow tables."""
