"""Comparing engines' version strings."""

import re


def parse_version(version: object) -> tuple[int, ...]:
    """The numbers of a release such as "0.5.15.post1", or none if the version is unknown."""
    release = re.match(r"v?(\d+(?:\.\d+)+)", str(version))
    numbers = tuple(map(int, release[1].split("."))) if release else ()
    return () if numbers[:2] in ((0, 0), (0, 1)) else numbers  # what a build with no tag says
