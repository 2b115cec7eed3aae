"""What all outside engines share: dialects, emulation, and the ways to reach them."""
