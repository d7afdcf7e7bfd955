"""Measurements of speed and memory. This file keeps a dependency's own `benchmarks` from shadowing ours."""
