# The only address that anyone is told. Nodes have no Service: they are reached by pod IP.
apiVersion: v1
kind: Service
metadata:
  name: registry
spec:
  selector:
    app.kubernetes.io/name: shuffled
    app.kubernetes.io/component: registry
  ports:
    - name: shuffled
      port: 7733
      targetPort: shuffled
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: registry
spec:
  replicas: 1  # a second would be another cluster
  serviceName: registry
  selector:
    matchLabels:
      app.kubernetes.io/name: shuffled
      app.kubernetes.io/component: registry
  template:
    metadata:
      labels:
        app.kubernetes.io/name: shuffled
        app.kubernetes.io/component: registry
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 7733
        runAsGroup: 7733
        fsGroup: 7733
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: registry
          image: shuffled:0.2.0
          args: [serve, --registry-only, --listen=0.0.0.0:7733, --dir=/var/lib/shuffled]
          env:
            - name: SHUFFLED_TOKEN
              valueFrom:
                secretKeyRef:
                  name: shuffled
                  key: token
            - name: SHUFFLED_REGISTRY  # for `kubectl exec ... shuffled status`
              value: 127.0.0.1:7733
          ports:
            - name: shuffled
              containerPort: 7733
          # It is ready without any node, so the nodes, which need it, never wait for themselves.
          readinessProbe:
            httpGet:
              path: /readyz
              port: shuffled
            periodSeconds: 2
            timeoutSeconds: 5
          startupProbe:
            httpGet:
              path: /healthz
              port: shuffled
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet:
              path: /healthz
              port: shuffled
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests:
              cpu: 500m
              memory: 1Gi
            limits:
              memory: 1Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: journal
              mountPath: /var/lib/shuffled
  volumeClaimTemplates:
    - metadata:
        name: journal
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 1Gi
