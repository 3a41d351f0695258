apiVersion: batch/v1
kind: Job
metadata:
  name: "@job"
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
      labels: {@trainer_label, remote-sim/volume: @volume}
    spec:
      serviceAccountName: @trainer
      restartPolicy: Never
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      # A ReadWriteOnce volume serves one node, so all pods that use it share a node.
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {remote-sim/volume: @volume}}}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: "@trainer_image"
          imagePullPolicy: IfNotPresent
          command: [remote-sim, train]
          args:
            - k8s://@namespace/@name
            - --out=/runs/$(RUN)
            - --auto-resume
            - --config=/settings/settings.yaml
            - @stop
            - --env=max_replicas=50
            # Time to pull the simulator's image, and for its startup probe.
            - --env=server_wait_s=1800
          env:
            - name: RUN
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['job-name']"}
            - name: REMOTE_SIM_TOKEN
              valueFrom:
                secretKeyRef: {name: @secret, key: token}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "4", memory: 8Gi@trainer_gpu_limit}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: runs, mountPath: /runs}
            - {name: settings, mountPath: /settings}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: runs, persistentVolumeClaim: {claimName: @volume}}
        - {name: settings, configMap: {name: @job-settings}}
        - {name: shm, emptyDir: {medium: Memory}}
