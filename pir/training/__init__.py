"""Gradients, clipping and updates."""
