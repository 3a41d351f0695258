apiVersion: batch/v1
kind: Job
metadata:
  name: "trainer"
spec:
  backoffLimit: 5
  # The next trainer starts only once the last has saved and gone.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      # An eviction is no failure, and neither is the SIGTERM of a deleted pod.
      - {action: Ignore, onPodConditions: [{type: DisruptionTarget}]}
      - {action: Ignore, onExitCodes: {operator: In, values: [130, 143]}}
      # A usage error would only repeat.
      - {action: FailJob, onExitCodes: {operator: In, values: [2]}}
  template:
    metadata:
      labels: {remote-sim/role: "trainer", remote-sim/volume: runs}
    spec:
      serviceAccountName: trainer
      restartPolicy: Never
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      # A ReadWriteOnce volume serves one node, so all pods that use it share a node.
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {remote-sim/volume: runs}}}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: "remote-sim-trainer:latest"
          imagePullPolicy: IfNotPresent
          command: [remote-sim, train]
          args:
            - k8s://rl/simulator
            - --out=/runs/$(RUN)
            - --auto-resume
            - --config=/settings/settings.yaml
            - --stop-return=400
            - --env=max_replicas=50
            # Time to pull the simulator's image, and for its startup probe.
            - --env=server_wait_s=1800
          env:
            - name: RUN
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['job-name']"}
            - name: REMOTE_SIM_TOKEN
              valueFrom:
                secretKeyRef: {name: remote-sim, key: token}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "4", memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: runs, mountPath: /runs}
            - {name: settings, mountPath: /settings}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: runs, persistentVolumeClaim: {claimName: runs}}
        - {name: settings, configMap: {name: trainer-settings}}
        - {name: shm, emptyDir: {medium: Memory}}
