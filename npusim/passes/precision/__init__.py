"""Mixed precision: which float type each op runs in."""
