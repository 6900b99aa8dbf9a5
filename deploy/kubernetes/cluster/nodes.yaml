apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: node
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: shuffled
      app.kubernetes.io/component: node
  # A node is stopped only once its successor has joined, so that its data has somewhere to go.
  updateStrategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  minReadySeconds: 10
  template:
    metadata:
      annotations:  # else the Cluster Autoscaler removes an idle host without draining its node
        cluster-autoscaler.kubernetes.io/enable-ds-eviction: "true"
      labels:
        app.kubernetes.io/name: shuffled
        app.kubernetes.io/component: node
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 315  # more than SHUFFLED_GRACE
      tolerations:  # so that trainers on such hosts have a node beside them
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      securityContext:
        runAsNonRoot: true
        runAsUser: 7733
        runAsGroup: 7733
        fsGroup: 7733
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: node
          image: shuffled:0.2.0
          args: [serve, --join=registry:7733, --listen=0.0.0.0:7733, --dir=/var/lib/shuffled]
          env:
            - name: SHUFFLED_MEMORY  # with 512Mi more as the memory limit
              value: 2Gi
            - name: SHUFFLED_DISK  # with a little more as the volume's size and the storage limit
              value: 20Gi
            - name: SHUFFLED_GRACE  # both of them take 190 s to hand over at 1 Gbit/s
              value: "300"
            - name: SHUFFLED_TOKEN
              valueFrom:
                secretKeyRef:
                  name: shuffled
                  key: token
            - name: SHUFFLED_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - name: NODE_NAME  # Clients with the same one write here, and replicas go elsewhere.
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          ports:
            - name: shuffled
              containerPort: 7733
          # Only the start waits for the registry. If its absence made nodes unready, a rollout
          # would replace them all at once, and if it failed their liveness, it would kill them.
          startupProbe:
            httpGet:
              path: /readyz
              port: shuffled
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 1800
          readinessProbe:
            httpGet:
              path: /healthz
              port: shuffled
            timeoutSeconds: 5
          livenessProbe:
            httpGet:
              path: /healthz
              port: shuffled
            timeoutSeconds: 5
            failureThreshold: 6
          resources:  # No CPU limit: a throttled node misses its heartbeats.
            requests:
              cpu: 500m
              memory: 2560Mi
              ephemeral-storage: 22Gi
            limits:
              memory: 2560Mi
              ephemeral-storage: 22Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: spill
              mountPath: /var/lib/shuffled
            - name: sockets
              mountPath: /run/shuffled
              subPath: shuffled
      volumes:
        - name: spill  # Nothing in it outlasts the process.
          emptyDir:
            sizeLimit: 21Gi
        - name: sockets
          persistentVolumeClaim:
            claimName: sockets
