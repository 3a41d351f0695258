# Add this to the settings of a Prometheus that may list and watch pods in the namespace @namespace.
scrape_configs:
  - job_name: remote-sim/@namespace/@name
    scrape_interval: 15s
    kubernetes_sd_configs:
      - role: pod
        namespaces: {names: ["@namespace"]}
        selectors: [{role: pod, label: "@simulator_selector"}]
    relabel_configs:
      - {action: keep, source_labels: [__meta_kubernetes_pod_container_port_name], regex: metrics}
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: pod}
      - {target_label: simulator, replacement: "@name"}
