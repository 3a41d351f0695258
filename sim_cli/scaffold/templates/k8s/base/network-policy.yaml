apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: "@name"
spec:
  podSelector:
    matchLabels: {@simulator_label}
  # Outgoing traffic stays open, for licence servers.
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {@trainer_label}
      ports: [{port: grpc}, {port: data}]
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: metrics}]
