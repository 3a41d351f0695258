namespace: rl
resources: [../runs, job.yaml]
