# Scenarios for the boiler: each has a name, and the options that its reset() is given.
warm: {setpoint: 40}
hot: {setpoint: 80}
