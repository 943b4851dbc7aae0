"""Process groups, gradient all-reduce and the data-parallel strategies."""
