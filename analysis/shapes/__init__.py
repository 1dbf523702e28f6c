"""The true shape of each value on each rank, where its type says only that a size is dynamic."""
