"""Adapters to trainers and eval harnesses. Each imports its host only when it is imported."""
