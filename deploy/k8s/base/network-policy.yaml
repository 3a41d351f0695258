apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: "simulator"
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: "simulator"}
  # Outgoing traffic stays open, for licence servers.
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {remote-sim/role: "trainer"}
      ports: [{port: grpc}, {port: data}]
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: metrics}]
