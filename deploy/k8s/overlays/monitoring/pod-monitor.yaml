apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: "simulator"
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: "simulator"}
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
      relabelings:
        - {action: replace, targetLabel: simulator, replacement: "simulator"}
