"""The `ps` dialect: what trainers and parameter servers exchange."""
