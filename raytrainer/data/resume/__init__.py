"""The saving of a loader's position within an epoch, and the return to that position."""
