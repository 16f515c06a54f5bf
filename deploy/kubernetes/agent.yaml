apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: benchfleet-agent
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: benchfleet-agent
  template:
    metadata:
      labels:
        app.kubernetes.io/name: benchfleet-agent
    spec:
      # runtimeClassName: nvidia  # needed where NVIDIA's runtime is not the nodes' default, as on k3s
      nodeSelector:
        nvidia.com/gpu.present: "true"
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      automountServiceAccountToken: false
      enableServiceLinks: false
      shareProcessNamespace: true  # so that the pod's first process reaps what a killed runner leaves
      securityContext:
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        # The kubelet makes a host's folder for root, and on some systems only root may make files in /run/lock.
        - name: prepare
          image: benchfleet-agent:0.1.0
          command:
            - sh
            - -ec
            - |
              chown 7733 /var/lib/benchfleet-agent
              chmod 700 /var/lib/benchfleet-agent
              umask 022
              touch /run/lock/benchfleet-next.lock /run/lock/benchfleet-host.lock
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [CHOWN, FOWNER, DAC_OVERRIDE]
          volumeMounts:
            - name: home
              mountPath: /var/lib/benchfleet-agent
            - name: lock
              mountPath: /run/lock
      containers:
        - name: agent
          image: benchfleet-agent:0.1.0
          args: [--name, $(NODE), --label, managed_by=kubernetes]
          env:
            - name: NODE
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: BENCHFLEET_INVITATION
              valueFrom:
                secretKeyRef:
                  name: benchfleet-invitation
                  key: token
                  optional: true  # a node that has joined needs none
            - name: BENCHFLEET_LOCK_DIR
              value: /run/lock
          resources:
            requests:
              cpu: "2"  # and no limit: throttling would show in the timings
              memory: 8Gi
            limits:
              nvidia.com/gpu: 1
          securityContext:
            runAsNonRoot: true
            runAsUser: 7733
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: home
              mountPath: /var/lib/benchfleet-agent
            - name: lock
              mountPath: /run/lock
            - name: tmp
              mountPath: /tmp
      volumes:
        # On the node, so that the agent's key and its undelivered results outlive the pod.
        - name: home
          hostPath:
            path: /var/lib/benchfleet-agent-pod
            type: DirectoryOrCreate
        # The node's own, so that this agent takes turns with any other there.
        - name: lock
          hostPath:
            path: /run/lock
            type: DirectoryOrCreate
        - name: tmp
          emptyDir: {}
