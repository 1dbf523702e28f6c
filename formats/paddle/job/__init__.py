"""A whole job for Paddle: the programs of all ranks, and the order in which each rank runs them."""
