# This run's RLlib settings, such as `lr: 3e-4`. The trainer chooses whatever is left out.
seed: 1
