"""Solving for the output layer and the taps, from one pass through the rest of the network."""
