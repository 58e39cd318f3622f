"""The fit functions and their report."""
