# The pod that the script `results` starts, and deletes when it is done.
apiVersion: v1
kind: Pod
metadata:
  generateName: @name-results-
  namespace: "@namespace"
  labels: {remote-sim/volume: @volume}
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  enableServiceLinks: false
  terminationGracePeriodSeconds: 1
  # A ReadWriteOnce volume serves one node, so all pods that use it share a node.
  affinity:
    podAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {remote-sim/volume: @volume}}}
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: results
      image: "@trainer_image"
      imagePullPolicy: IfNotPresent
      # If the script is killed, the pod still lets go of the volume after a day.
      command: [sleep, "86400"]
      workingDir: /runs
      ports:
        - {name: tensorboard, containerPort: 6006}
      resources:
        requests: {cpu: 10m, memory: 128Mi}
        limits: {memory: 2Gi}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: runs, mountPath: /runs, readOnly: true}
  volumes:
    - {name: runs, persistentVolumeClaim: {claimName: @volume}}
