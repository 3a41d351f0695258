apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: "@name"
spec:
  selector:
    matchLabels: {@simulator_label}
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
      relabelings:
        - {action: replace, targetLabel: simulator, replacement: "@name"}
