# The simulators, and a volume for checkpoints. Both trainer overlays build on this.
namespace: rl
resources: [../../base, volume.yaml]
