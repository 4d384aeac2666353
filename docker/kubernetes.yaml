# Set `image` and RECORDFEED_ROOT, and make the secret first:
#   kubectl create secret generic recordfeed --from-literal=token="$(openssl rand -hex 24)"
#
# Streams go to http://recordfeed:8000, which spreads them over the replicas. Named streams and
# snapshots live on one server, so they go to the address in RECORDFEED_PRIMARY.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: recordfeed
spec:
  replicas: 3
  serviceName: recordfeed-pods
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: recordfeed}
  template:
    metadata:
      labels: {app: recordfeed}
    spec:
      # Otherwise the Service below would set RECORDFEED_PORT to a tcp:// URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 15
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: recordfeed}
      containers:
        - name: recordfeed
          image: recordfeed:0.2.0
          ports:
            - {name: http, containerPort: 8000}
          env:
            - {name: RECORDFEED_ROOT, value: "s3://my-bucket/records"}
            - {name: RECORDFEED_MEMORY_LIMIT, value: 4GiB}
            - {name: RECORDFEED_PRIMARY, value: "http://recordfeed-0.recordfeed-pods:8000"}
            - {name: RECORDFEED_DATA_CACHE, value: /cache/data}
            # The image's kernels fit only the CPU model that built it.
            - {name: RECORDFEED_CACHE_DIR, value: /state/kernels}
            - {name: RECORDFEED_LOG_FORMAT, value: json}
            - name: RECORDFEED_TOKEN
              valueFrom:
                secretKeyRef: {name: recordfeed, key: token}
          envFrom:
            # The store's variables, such as AWS_REGION and AWS_ACCESS_KEY_ID.
            - secretRef: {name: recordfeed-storage, optional: true}
          resources:
            requests: {cpu: "4", memory: 6Gi}
            limits: {cpu: "4", memory: 6Gi}
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            failureThreshold: 30
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: cache, mountPath: /cache}
  volumeClaimTemplates:
    - metadata: {name: state}  # snapshots, indexes and kernels
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 50Gi}}
    - metadata: {name: cache}  # plain copies of the data
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 200Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: recordfeed
spec:
  selector: {app: recordfeed}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# Gives each replica a name of its own.
apiVersion: v1
kind: Service
metadata:
  name: recordfeed-pods
spec:
  clusterIP: None
  selector: {app: recordfeed}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: recordfeed
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: recordfeed}
