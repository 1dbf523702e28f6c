"""What each op computes, as a term."""
