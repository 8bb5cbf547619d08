# Profiles one pod's JVM from a second container. Build the image from the Dockerfile beside this file.
apiVersion: v1
kind: Pod
metadata:
  name: shop
spec:
  shareProcessNamespace: true
  # As the same user, the profiler needs no capability. Where perf events are forbidden, the agent's timers stand in.
  securityContext: { runAsUser: 1000, runAsGroup: 1000, runAsNonRoot: true, seccompProfile: { type: RuntimeDefault } }
  containers:
    - name: shop
      image: shop:latest
    - name: stackweave
      image: stackweave:0.1.0
      args: [record, -p, java, --every, 15s, --push, "http://pyroscope:4040", --service, shop, --spool, /spool/windows]
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: { drop: [ALL] }
      resources:
        requests: { cpu: 20m, memory: 64Mi }
        limits: { memory: 256Mi }
      volumeMounts:
        - { name: spool, mountPath: /spool }
  volumes:
    - { name: spool, emptyDir: { sizeLimit: 300Mi } }
