import resource
import statistics
import time
from pathlib import Path


def resident_mebibytes(process="self"):
    return int(Path(f"/proc/{process}/statm").read_text().split()[1]) * resource.getpagesize() >> 20


def cpu_seconds(process):
    """Of all its threads. /proc/PID/stat counts only hundredths of a second."""
    stats = Path(f"/proc/{process}/task").glob("*/schedstat")
    return sum(int(each.read_text().split()[0]) for each in stats) / 1e9


def seconds_of(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def median_seconds(works, repeats):
    """Of each work, after a round that is not counted. They take turns, since machines drift."""
    times = [[] for _ in works]
    for _ in range(1 + repeats):
        for work, own in zip(works, times, strict=True):
            own.append(seconds_of(work))
    return [statistics.median(own[1:]) for own in times]
