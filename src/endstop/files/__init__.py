"""File plumbing that several packages need.

text.py decodes the files that users bring, atomic.py replaces a file all at once, and
descriptors.py raises the limit on open files.
"""
