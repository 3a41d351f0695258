# The volume that holds every run. Deleting it deletes their checkpoints.
namespace: "@namespace"
resources: [volume.yaml]
