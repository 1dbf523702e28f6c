"""What `pirkit-opt` offers to someone who debugs a pass."""
