"""Everything that needs Ray: actors, placement, supervision and Tune."""
