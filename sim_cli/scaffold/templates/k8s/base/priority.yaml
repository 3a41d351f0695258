# Lower than an ordinary pod's, so that a trainer that restarts on a full cluster gets its place back.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: remote-sim.@namespace.@name
# Cluster Autoscaler adds no nodes for pods below -10.
value: -5
preemptionPolicy: Never
