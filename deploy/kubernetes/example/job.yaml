# Gives the first pod the name train-0.train, under which torchrun's agents meet.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    metadata:
      labels:
        shuffled-client: "true"  # see the NetworkPolicy
    spec:
      subdomain: train
      restartPolicy: OnFailure  # The data is in the nodes, and is not loaded again.
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 7733
        runAsGroup: 7733
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: train
          image: shuffled-train:0.2.0
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=1
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=train-0.train
            - --master-port=29500
            - examples/train_ddp.py
          env:
            - name: SHUFFLED_REGISTRY
              value: registry.shuffled:7733
            - name: SHUFFLED_TOKEN
              valueFrom:
                secretKeyRef:
                  name: shuffled
                  key: token
            - name: NODE_NAME  # by which the client finds the node on its own host
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          resources:
            requests:
              cpu: "1"
              memory: 2Gi
            limits:
              memory: 2Gi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: sockets  # to share memory with that node
              mountPath: /run/shuffled
              subPath: shuffled
              readOnly: true
      volumes:
        - name: sockets
          persistentVolumeClaim:
            claimName: sockets
