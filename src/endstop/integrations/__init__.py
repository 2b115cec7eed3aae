"""Adapters to trainers and eval harnesses.

Each turns its host's batches into `Request`s for an `LLM`, and the completions back into the host's
layout. A host is imported only with its own module.
"""
