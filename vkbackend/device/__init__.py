"""Devices: what they can do, and how memory, pipelines and submissions reach them."""
