"""One engine for every strategy: a simulated clock, an explicit state, and three steps a round."""
