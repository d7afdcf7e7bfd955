"""How long this process has been running."""

import time

import psutil


def process_age_s() -> float:
    born = psutil.Process().create_time()
    # On Linux that time is given from a boot time that is rounded to the second.
    if hasattr(time, "CLOCK_BOOTTIME"):
        return time.clock_gettime(time.CLOCK_BOOTTIME) - (born - psutil.boot_time())
    return time.time() - born
