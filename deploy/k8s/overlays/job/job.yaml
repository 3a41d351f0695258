apiVersion: batch/v1
kind: Job
metadata:
  name: trainer
spec:
  backoffLimit: 5
  template:
    metadata:
      labels: {remote-sim/role: trainer}
    spec:
      serviceAccountName: trainer
      restartPolicy: Never
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: remote-sim-trainer:latest
          imagePullPolicy: IfNotPresent
          # A pod that replaces an evicted one goes on from the last checkpoint.
          command: [sh, -c, 'test -e /runs/job/latest && set -- "$@" --resume=/runs/job; exec remote-sim train "$@"', sh]
          args: ["k8s://rl/simulator", --out=/runs/job, --stop-return=400, --env=max_replicas=50]
          env:
            - name: REMOTE_SIM_TOKEN
              valueFrom:
                secretKeyRef: {name: remote-sim, key: token}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "4", memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: runs, mountPath: /runs}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: runs, persistentVolumeClaim: {claimName: runs}}
        - {name: shm, emptyDir: {medium: Memory}}
