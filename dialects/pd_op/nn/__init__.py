"""Activations, norms, look-ups, recurrent layers and losses."""
