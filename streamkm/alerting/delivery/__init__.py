"""Delivers incident notices to HTTP endpoints, at least once, without blocking the main loop."""
