namespace: "@namespace"
resources:
  - simulator.yaml
  - priority.yaml
  - network-policy.yaml
  - rbac.yaml
images:
  - name: simulator
    newName: "@image_name"  # Your simulator's image.
    newTag: "@image_tag"
