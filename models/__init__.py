"""Ordinary torch modules, one per file."""
