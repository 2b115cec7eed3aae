"""What each setting means. No I/O and no torch."""
