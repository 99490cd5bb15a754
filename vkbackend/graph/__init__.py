"""Dispatches over tensors, and how a list of them becomes recordings: scratch, barriers and submissions."""
