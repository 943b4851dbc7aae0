"""The loading of the user's data as each rank's microbatches, and its exact resumption."""
