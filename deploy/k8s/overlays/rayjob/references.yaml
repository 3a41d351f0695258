# Tells kustomize where a RayJob names a ConfigMap.
nameReference:
  - kind: ConfigMap
    fieldSpecs:
      - {kind: RayJob, path: spec/rayClusterSpec/headGroupSpec/template/spec/volumes/configMap/name}
