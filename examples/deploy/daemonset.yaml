# Profiles every process of every node. Build the image from the Dockerfile beside this file.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: stackweave
spec:
  selector:
    matchLabels: { app: stackweave }
  template:
    metadata:
      labels: { app: stackweave }
    spec:
      hostPID: true
      automountServiceAccountToken: false
      containers:
        - name: stackweave
          image: stackweave:0.1.0
          args: [record, -a, --every, 15s, --push, "http://pyroscope:4040", --spool, /spool/windows, --label, host=$(NODE)]
          env:
            - name: NODE
              valueFrom: { fieldRef: { fieldPath: spec.nodeName } }
          securityContext:
            readOnlyRootFilesystem: true
            # The default profile lets a container read only processes under the same profile.
            appArmorProfile: { type: Unconfined }
            capabilities:
              drop: [ALL]
              # Where the nodes' kernel.perf_event_paranoid is 2 or less, PERFMON and BPF can take the place of SYS_ADMIN.
              add: [SYS_ADMIN, SYS_PTRACE, DAC_READ_SEARCH, SYSLOG, IPC_LOCK]
          resources:
            requests: { cpu: 50m, memory: 256Mi }
            limits: { memory: 1Gi }
          volumeMounts:
            - { name: spool, mountPath: /spool }
      volumes:
        - { name: spool, emptyDir: { sizeLimit: 300Mi } }
