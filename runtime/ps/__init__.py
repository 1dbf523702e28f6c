"""The ranks of a parameter-server job, as generators that either engine can run."""
