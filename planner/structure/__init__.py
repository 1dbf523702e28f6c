"""What the planner reads off a program's dataflow: its dimensions, its blocks, and what it could recompute."""
