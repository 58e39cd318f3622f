"""Expectation-maximisation for pairs, from any start.

The number of planes and their frequencies change as it goes, and compiling each shape would take
longer than the sums do. So it runs in NumPy on the host.
"""
