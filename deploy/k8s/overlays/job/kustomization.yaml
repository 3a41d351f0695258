# One run. For another, copy this folder and give the copy a suffix of its own.
# The suffix ends the name of the Job, which is also the name of the run's folder.
nameSuffix: ""
namespace: "rl"
resources: [job.yaml]
configMapGenerator:
  - name: trainer-settings
    files: [settings.yaml]
