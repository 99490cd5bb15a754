"""The HTTP server behind `vkinfer serve`."""
