# Build an image named troupe with the command on its PATH, and apply this. The nodes start once they have the secret:
#
#   kubectl exec troupe-scheduler-0 -- cat /state/cluster.yaml >cluster.yaml
#   kubectl create secret generic troupe-cluster --from-file cluster.yaml
apiVersion: v1
kind: Service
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
      containers:
        - name: scheduler
          image: troupe
          command: [troupe, scheduler, --state, /state, --listen, "0.0.0.0:7070", --advertise, troupe-scheduler]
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
  selector: {matchLabels: {app: troupe-node}}
  template:
    metadata: {labels: {app: troupe-node}}
    spec:
      terminationGracePeriodSeconds: 130 # for the workers to hand their shards over
      containers:
        - name: node
          image: troupe
          command: [troupe, node, --cluster, /secret/cluster.yaml, --cpus, "8"]
          resources: {limits: {cpu: 8, nvidia.com/gpu: 1}}
          volumeMounts: [{name: secret, mountPath: /secret, readOnly: true}]
      volumes:
        - name: secret
          secret: {secretName: troupe-cluster}
