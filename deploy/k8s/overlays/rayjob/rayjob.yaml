apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: trainer
spec:
  entrypoint: remote-sim train k8s://rl/simulator --out=/runs/rayjob --stop-return=400 --env=max_replicas=50
  # No submitter pod, which would need a security context of its own.
  submissionMode: HTTPMode
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: {disable-usage-stats: "true"}
      template:
        metadata: &trainer
          labels: {remote-sim/role: trainer}
        spec:
          serviceAccountName: trainer
          securityContext: &pod
            runAsNonRoot: true
            runAsUser: 10001
            fsGroup: 10001
            seccompProfile: {type: RuntimeDefault}
          containers:
            - &container
              name: ray
              # Built with EXTRAS=rllib,k8s,kuberay.
              image: remote-sim-trainer:latest
              imagePullPolicy: IfNotPresent
              env:
                - name: REMOTE_SIM_TOKEN
                  valueFrom:
                    secretKeyRef: {name: remote-sim, key: token}
              resources:
                requests: {cpu: "2", memory: 4Gi}
                limits: {cpu: "2", memory: 8Gi}
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: runs, mountPath: /runs}
          volumes:
            - {name: runs, persistentVolumeClaim: {claimName: runs}}
    workerGroupSpecs:
      - groupName: runners
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          metadata: *trainer
          spec:
            serviceAccountName: trainer
            securityContext: *pod
            containers:
              - <<: *container
                volumeMounts: []
