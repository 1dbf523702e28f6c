"""Parameter-server passes."""
