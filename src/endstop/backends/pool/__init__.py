"""Several servers of one engine, as one backend.

The `Router` chooses a replica by prefix cache and load. The `Pool` leaves out replicas that fail,
and brings them back with the current weights. Moving a sample is the continuation loop's job.
"""
