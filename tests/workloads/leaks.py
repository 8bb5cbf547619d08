"""Keeps 256 KB a round in `leak`, and nothing in `churn`. Usage: python leaks.py SECONDS."""

import os
import sys
import time

kept = []


def leak():
    kept.append(bytearray(262144))


def churn():
    return len(bytearray(1048576))


end = time.monotonic() + float(sys.argv[1])
print("ready", flush=True)
while time.monotonic() < end:
    leak()
    churn()
    time.sleep(0.005)
os._exit(0)
