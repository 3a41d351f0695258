# Whoever may submit a job to Ray can run any code, so only this run's pods and KubeRay are let in.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: "trainer"
spec:
  podSelector:
    matchLabels: {remote-sim/ray: set-by-kustomize}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {remote-sim/ray: set-by-kustomize}
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports: [{port: 8265}]
