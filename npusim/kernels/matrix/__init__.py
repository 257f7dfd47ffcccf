"""Matrix products and attention, with the layouts of their operands."""
