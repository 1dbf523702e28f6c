"""What the user asks for: a plan's placements, as constraints in the program."""
