"""Read Parquet files as a map-style dataset, and encode predictions as Arrow tables."""
