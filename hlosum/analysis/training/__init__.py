"""What a run did over its steps: the ranges of its values, and the first to leave its own."""
