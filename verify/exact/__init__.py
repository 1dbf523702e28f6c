"""Show that two programs are equal over the reals, from the programs alone."""
