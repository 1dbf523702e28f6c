"""The commands `pirkit-opt` and `pirkit-run`."""
