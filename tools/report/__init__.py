"""What a plan costs, worked out from shapes alone."""
