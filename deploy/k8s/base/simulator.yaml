apiVersion: apps/v1
kind: Deployment
metadata:
  name: simulator
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: simulator}
  strategy:
    # A new pod is ready before an old one goes. With scarce licences, swap these two.
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/name: simulator}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # REMOTE_SIM_GRACE, and time for the simulators to close.
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: simulator
          image: simulator
          imagePullPolicy: IfNotPresent
          env:
            - {name: REMOTE_SIM_CAPACITY, value: "2"}
            - {name: REMOTE_SIM_GRACE, value: "100"}
            - {name: REMOTE_SIM_HEALTH_PORT, value: "50052"}
            - {name: REMOTE_SIM_METRICS_PORT, value: "9090"}
            - name: REMOTE_SIM_TOKEN
              valueFrom:
                secretKeyRef: {name: remote-sim, key: token}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: health, containerPort: 50052}
            - {name: metrics, containerPort: 9090}
          # The server builds one simulator before it listens.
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
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
---
# Headless, because trainers place instances on pods themselves.
apiVersion: v1
kind: Service
metadata:
  name: simulator
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: simulator}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: simulator
spec:
  maxUnavailable: 25%
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: simulator}
---
# While a trainer has the Deployment scaled up, this holds the count to go back to.
apiVersion: v1
kind: ConfigMap
metadata:
  name: simulator-scale
