# One run on a Ray cluster of its own. It needs KubeRay 1.6 or later.
# For another run, copy this folder and give the copy a suffix of its own.
# The suffix ends the name of the RayJob, which is also the name of the run's folder.
nameSuffix: -ray
namespace: "rl"
resources: [rayjob.yaml, network-policy.yaml]
configMapGenerator:
  - name: trainer-settings
    files: [settings.yaml]
configurations: [references.yaml]
replacements:
  - source: {kind: RayJob, fieldPath: metadata.name}
    targets:
      - select: {kind: RayJob}
        fieldPaths:
          - spec.submitterPodTemplate.spec.containers.0.env.[name=RUN].value
          - spec.submitterPodTemplate.metadata.labels.remote-sim/ray
          - spec.rayClusterSpec.headGroupSpec.template.metadata.labels.remote-sim/ray
          - spec.rayClusterSpec.workerGroupSpecs.*.template.metadata.labels.remote-sim/ray
      - select: {kind: NetworkPolicy}
        fieldPaths:
          - spec.podSelector.matchLabels.remote-sim/ray
          - spec.ingress.0.from.0.podSelector.matchLabels.remote-sim/ray
