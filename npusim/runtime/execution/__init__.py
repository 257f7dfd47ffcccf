"""Links a plan, and runs it on a team of threads."""
