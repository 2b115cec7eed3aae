"""Several servers of one engine, as one backend."""
