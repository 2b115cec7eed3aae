"""File plumbing."""
