"""The caller's side of a run: its folder, signals and progress."""
