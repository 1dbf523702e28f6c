"""What an op, a job or a whole step costs in FLOPs, memory and traffic, from shapes alone."""
