"""The Dockerfiles, the Compose file and the manifests that `remote-sim init` writes, and that `deploy/` holds."""
