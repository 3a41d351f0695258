# For the Prometheus Operator, and for a Grafana that loads boards from labelled ConfigMaps.
# Without them, use prometheus.yaml, and import dashboard.json by hand.
namespace: "@namespace"
resources: [pod-monitor.yaml]
configMapGenerator:
  - name: @name-dashboard
    files: [@namespace.@name.json=dashboard.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"}
