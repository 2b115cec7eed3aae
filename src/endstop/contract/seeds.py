"""Where each sample's seed comes from."""

import hashlib
import secrets

# Seeds that we make fit a double, so they survive JavaScript and data frames.
_SEED_BITS = 53


def row_seed(seed: int, row: int) -> int:
    """The seed of one request, from a seed that many share."""
    return _derive("row", seed, row)


def sample_seed(seed: int, index: int) -> int:
    """The seed of sample `index` of a request. Hashing keeps seeds 1 and 2 from sharing samples."""
    return seed if index == 0 else _derive("sample", seed, index)


def resume_seed(seed: int, position: int) -> int:
    """The seed for the rest of a sample, on an engine whose noise starts anew at each request."""
    return _derive("resume", seed, position)


def fresh_seed() -> int:
    return secrets.randbits(_SEED_BITS)


def _derive(purpose: str, seed: int, number: int) -> int:
    digest = hashlib.blake2b(f"{purpose}:{seed}:{number}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> (64 - _SEED_BITS)
