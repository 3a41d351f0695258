"""A hand-written controller for the boiler, to compare a policy with.

remote-sim evaluate thermostat:control random --target local://boiler:Boiler --scenarios scenarios.yaml
"""

import numpy as np


def control(observation):
    """The power that makes up for the heat loss, and more or less in proportion to the error."""
    error, setpoint = 100 * observation
    return np.clip([0.008 * (setpoint - 20) - 0.1 * error], 0, 1)
