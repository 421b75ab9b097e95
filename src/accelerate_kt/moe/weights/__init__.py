"""Expert weights: their states and moves, their storage in each state, and the parameter that presents them."""
