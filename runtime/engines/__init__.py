"""What runs the ranks: a simulation, MPI, Paddle or XLA."""
