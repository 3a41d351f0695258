# Needs the KubeRay operator.
namespace: rl
resources: [../runs, rayjob.yaml]
