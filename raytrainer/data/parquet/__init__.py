"""A map-style dataset over Parquet files, and the encoding of predictions as Arrow tables."""
