"""The embedded engine. Needs torch."""
