"""Starts, EM and the verdict for samples from one orbit."""
