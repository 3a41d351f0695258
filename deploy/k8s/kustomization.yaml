# Simulator pods behind k8s://rl/simulator. They wait for the Secret that docs/kubernetes.md creates.
resources: [base]
