"""Passes that make the collectives of a local program fewer, smaller or better placed."""
