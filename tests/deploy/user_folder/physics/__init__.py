import time

from vendor_solver import GAIN


def flow(valve):
    time.sleep(0.01)
    return GAIN * (int(valve) - 1)
