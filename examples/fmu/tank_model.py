"""Stands in for a model exported from a modelling tool: `pythonfmu build -f tank_model.py` makes Tank.fmu."""

from pythonfmu import Fmi2Causality, Fmi2Slave, Fmi2Variability, Real


class Tank(Fmi2Slave):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.valve, self.start_level, self.level = 0.0, 1.0, 1.0
        self.register_variable(Real("valve", causality=Fmi2Causality.input))
        self.register_variable(
            Real("start_level", causality=Fmi2Causality.parameter, variability=Fmi2Variability.fixed)
        )
        self.register_variable(Real("level", causality=Fmi2Causality.output))

    def exit_initialization_mode(self):
        self.level = self.start_level

    def do_step(self, current_time, step_size):
        self.level = max(self.level + step_size * (0.2 * self.valve - 0.1 * self.level**0.5), 0.0)
        return True
