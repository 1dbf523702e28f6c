"""Process groups and their collectives, on arrays and on IR values."""
