apiVersion: apps/v1
kind: Deployment
metadata:
  name: "simulator"
spec:
  # No `replicas`, or each `kubectl apply` would undo the count that a trainer or `kubectl scale` has set.
  selector:
    matchLabels: {app.kubernetes.io/name: "simulator"}
  strategy:
    # Up to three pods, a new one is ready before an old one goes. With scarce licences, use 0 and 1.
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 25%}
  template:
    metadata:
      labels: {app.kubernetes.io/name: "simulator"}
    spec:
      priorityClassName: remote-sim.rl.simulator
      automountServiceAccountToken: false
      enableServiceLinks: false
      # REMOTE_SIM_GRACE, and time for the simulators to close.
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # /sim is the working folder and the home. The root is read-only, so the simulator gets a copy to write in.
        - name: copy-home
          image: simulator
          imagePullPolicy: IfNotPresent
          command: [cp, -R, /sim/., /copy]
          resources:
            requests: {cpu: 10m, memory: 16Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: home, mountPath: /copy}
      containers:
        - name: simulator
          image: simulator
          imagePullPolicy: IfNotPresent
          env:
            - {name: REMOTE_SIM_CAPACITY, value: "2"}
            - {name: REMOTE_SIM_GRACE, value: "100"}
            - {name: REMOTE_SIM_HEALTH_PORT, value: "50052"}
            - {name: REMOTE_SIM_DATA_PORT, value: "50053"}
            - {name: REMOTE_SIM_METRICS_PORT, value: "9090"}
            - name: REMOTE_SIM_TOKEN
              valueFrom:
                secretKeyRef: {name: remote-sim, key: token}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: health, containerPort: 50052}
            - {name: data, containerPort: 50053}
            - {name: metrics, containerPort: 9090}
          # The server builds one simulator before it listens. The trainer's `server_wait_s` must outlast these 900 s.
          startupProbe:
            grpc: {port: 50052, service: liveness}
            periodSeconds: 2
            failureThreshold: 450
          readinessProbe:
            grpc: {port: 50052}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            grpc: {port: 50052, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 2048Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: home, mountPath: /sim}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
---
# Headless, because trainers place instances on pods themselves.
apiVersion: v1
kind: Service
metadata:
  name: "simulator"
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: "simulator"}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: data, port: 50053, targetPort: data}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: "simulator"
spec:
  maxUnavailable: 25%
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: "simulator"}
---
# While a trainer has the Deployment scaled up, this holds the count to go back to.
apiVersion: v1
kind: ConfigMap
metadata:
  name: simulator-scale
