namespace: "rl"
resources:
  - simulator.yaml
  - priority.yaml
  - network-policy.yaml
  - rbac.yaml
images:
  - name: simulator
    newName: "remote-sim"  # Your simulator's image.
    newTag: "latest"
