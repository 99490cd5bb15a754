"""The command line. Nothing in this package is public API."""
