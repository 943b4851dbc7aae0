"""Tools that find, snapshot and restore the state in the user's Python objects."""
