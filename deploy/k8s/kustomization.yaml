# Simulator pods behind k8s://rl/simulator. They wait for the Secret remote-sim, with the key `token`.
resources: [namespace.yaml, overlays/runs, base]
