"""The parts of `listing`: the walk through an input, and the rules for what it finds."""
