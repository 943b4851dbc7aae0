"""One process's life: its set-up, and its seat in one generation after another."""
