# One run. For another, copy this folder and give the copy a suffix of its own.
# The suffix ends the name of the Job, which is also the name of the run's folder.
nameSuffix: "@run_suffix"
namespace: "@namespace"
resources: [job.yaml]
configMapGenerator:
  - name: @job-settings
    files: [settings.yaml]
