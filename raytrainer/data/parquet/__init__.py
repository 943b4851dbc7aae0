"""`ParquetDataset`."""
