# The volume that holds every run. Deleting it deletes their checkpoints.
namespace: "rl"
resources: [volume.yaml]
