"""What `pirkit-opt` offers to someone who debugs a pass. Each part is imported when its option is given."""
