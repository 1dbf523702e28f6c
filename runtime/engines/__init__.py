"""What runs the ranks: a simulation, MPI or Paddle."""
