# The image is the Containerfile's. The nodes' pods wait until they have the scheduler's secret. See docs/deploy.md.
#
#   kubectl exec troupe-scheduler-0 -- cat /state/troupe/cluster.yaml >cluster.yaml
#   kubectl create secret generic troupe-cluster --from-file cluster.yaml
apiVersion: v1
kind: Service # not headless: a node needs this name to resolve, even while the scheduler is down
metadata: {name: troupe-scheduler}
spec:
  selector: {app: troupe-scheduler}
  ports: [{port: 7070}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: troupe-scheduler}
spec:
  serviceName: troupe-scheduler
  selector: {matchLabels: {app: troupe-scheduler}}
  template:
    metadata: {labels: {app: troupe-scheduler}}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
        fsGroup: 10001 # lets the image's user write to the volume
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: scheduler
          image: troupe:0.1.0
          imagePullPolicy: IfNotPresent
          command: [troupe, scheduler, --state, /state/troupe, --listen, "0.0.0.0:7070", --advertise, troupe-scheduler]
          readinessProbe: {tcpSocket: {port: 7070}, periodSeconds: 2}
          resources: {requests: {cpu: 1, memory: 1Gi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: state, mountPath: /state}]
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 100Gi}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: troupe-node}
spec:
  replicas: 2
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}} # an update needs no spare GPU
  selector: {matchLabels: {app: troupe-node}}
  template:
    metadata: {labels: {app: troupe-node}}
    spec:
      terminationGracePeriodSeconds: 180 # for the workers to hand their shards over
      automountServiceAccountToken: false # jobs could read it
      securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      containers:
        - name: node
          image: troupe:0.1.0
          imagePullPolicy: IfNotPresent
          command: [troupe, node, --cluster, /secret/cluster.yaml, --work, /home/troupe/work]
          resources: {limits: {cpu: 8, memory: 32Gi, nvidia.com/gpu: 1}} # the node offers these CPUs and GPUs
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: secret, mountPath: /secret, readOnly: true}
            - {name: home, mountPath: /home/troupe}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: secret, secret: {secretName: troupe-cluster}}
        - {name: home, emptyDir: {}} # jobs' folders and requirements, which outlast a restart of the container
        - {name: shm, emptyDir: {medium: Memory}} # for NCCL and PyTorch's loaders; it counts towards the memory limit
