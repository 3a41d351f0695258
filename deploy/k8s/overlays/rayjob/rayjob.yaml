apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: "trainer"
spec:
  # The submitter's shell fills in $RUN.
  entrypoint: >-
    remote-sim train k8s://rl/simulator --out=/runs/$RUN --auto-resume --config=/settings/settings.yaml
    --stop-return=400 --env=max_replicas=50 --env=server_wait_s=1800
  # Each retry gets a new Ray cluster, and goes on from the last checkpoint.
  backoffLimit: 5
  shutdownAfterJobFinishes: true
  # The submitter's Job follows the trainer's log, and keeps it after the Ray cluster has gone.
  submissionMode: K8sJobMode
  submitterPodTemplate:
    metadata:
      labels: {remote-sim/ray: set-by-kustomize}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: &pod
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: submitter
          # Built with EXTRAS=rllib,k8s,kuberay.
          image: &image "remote-sim-trainer:latest"
          imagePullPolicy: IfNotPresent
          env:
            - {name: RUN, value: set-by-kustomize}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext: &container
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
  rayClusterSpec:
    # The oldest that the image may hold. Without it, KubeRay probes with wget, which the image lacks.
    rayVersion: "2.56.0"
    # KubeRay makes a token, without which Ray accepts no job.
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {disable-usage-stats: "true"}
      template:
        metadata:
          labels: {remote-sim/role: "trainer", remote-sim/volume: runs, remote-sim/ray: set-by-kustomize}
        spec:
          serviceAccountName: trainer
          securityContext: *pod
          # A ReadWriteOnce volume serves one node, so all pods that use it share a node.
          affinity:
            podAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {remote-sim/volume: runs}}}
          containers:
            - name: ray
              image: *image
              imagePullPolicy: IfNotPresent
              env: &env
                - name: REMOTE_SIM_TOKEN
                  valueFrom:
                    secretKeyRef: {name: remote-sim, key: token}
              resources:
                requests: {cpu: "2", memory: 4Gi}
                limits: {cpu: "2", memory: 8Gi}
              securityContext: *container
              volumeMounts:
                - {name: runs, mountPath: /runs}
                - {name: settings, mountPath: /settings}
          volumes:
            - {name: runs, persistentVolumeClaim: {claimName: runs}}
            - {name: settings, configMap: {name: trainer-settings}}
    workerGroupSpecs:
      - groupName: runners
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          metadata:
            labels: {remote-sim/role: "trainer", remote-sim/ray: set-by-kustomize}
          spec:
            serviceAccountName: trainer
            securityContext: *pod
            containers:
              - name: ray
                image: *image
                imagePullPolicy: IfNotPresent
                env: *env
                resources:
                  requests: {cpu: "2", memory: 4Gi}
                  limits: {cpu: "2", memory: 8Gi}
                securityContext: *container
