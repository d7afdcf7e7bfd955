"""Differential privacy: the noise, and the ε that it buys."""
