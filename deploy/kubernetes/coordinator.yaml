apiVersion: v1
kind: Service
metadata:
  name: benchfleet
spec:
  selector:
    app.kubernetes.io/name: benchfleet
  ports:
    - name: bus
      port: 7733
      targetPort: bus
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: benchfleet
spec:
  replicas: 1  # a fleet has one coordinator
  serviceName: benchfleet
  selector:
    matchLabels:
      app.kubernetes.io/name: benchfleet
  template:
    metadata:
      labels:
        app.kubernetes.io/name: benchfleet
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 7733
        fsGroup: 7733
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: coordinator
          image: benchfleet:0.1.0
          # Invitations carry the advertised address. For people and hosts outside the cluster, give one they can reach.
          args: [serve, --listen, "0.0.0.0:7733", --advertise, "benchfleet.$(NAMESPACE).svc:7733"]
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
          ports:
            - name: bus
              containerPort: 7733
          readinessProbe:
            tcpSocket:
              port: bus
          resources:
            requests:
              cpu: 500m
              memory: 1Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: home
              mountPath: /var/lib/benchfleet
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: home
      spec:
        accessModes: [ReadWriteOnce]  # block storage: SQLite is not safe on a network file system
        resources:
          requests:
            storage: 100Gi
