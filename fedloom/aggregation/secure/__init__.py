"""Sums that show no single term. Inside one cluster they simulate a protocol, and are no trust boundary."""
