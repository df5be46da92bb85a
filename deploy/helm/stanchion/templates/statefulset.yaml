{{- $cache := .Values.cache -}}
{{- $tag := include "stanchion.text" (.Values.image.tag | default .Chart.AppVersion) -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "stanchion.name" . }}
  labels: {{- include "stanchion.labels" . | nindent 4 }}
spec:
  serviceName: {{ include "stanchion.name" . }}
  replicas: {{ .Values.replicaCount }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "stanchion.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "stanchion.labels" . | nindent 8 }}
      annotations: {{- toYaml .Values.podAnnotations | nindent 8 }}
    spec:
      # The server needs a few seconds after the drain, to end its workers and send its traces.
      terminationGracePeriodSeconds: {{ add .Values.drain.delaySeconds .Values.drain.seconds 10 }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- range $key := list "imagePullSecrets" "runtimeClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      containers:
        - name: server
          image: {{ printf "%s:%s" .Values.image.repository $tag | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - {{ printf "--model=%s" (required "set model" .Values.model) | quote }}
            {{- range .Values.args }}
            - {{ include "stanchion.text" . | quote }}
            {{- end }}
            - --port=8000
            - --shutdown-timeout={{ .Values.drain.seconds }}
          env: {{- toYaml .Values.env | nindent 12 }}
          {{- with .Values.existingSecret }}
          envFrom:
            - secretRef:
                name: {{ . | quote }}
          {{- end }}
          ports:
            - name: http
              containerPort: 8000
          # /health is 200 from the moment that the port opens, however long the model then loads.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # A lost worker is back within seconds, and requests wait for it.
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ .Values.drain.delaySeconds | quote }}]
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: tmp
          emptyDir: {}
        - name: shm  # NCCL needs more than a container's default of 64 MB
          emptyDir: {medium: Memory}
        {{- if $cache.existingClaim }}
        - name: cache
          persistentVolumeClaim:
            claimName: {{ $cache.existingClaim | quote }}
        {{- else if not $cache.persistent }}
        - name: cache
          emptyDir:
            sizeLimit: {{ $cache.size }}
        {{- end }}
  {{- if and $cache.persistent (not $cache.existingClaim) }}
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $cache.storageClassName }}
        storageClassName: {{ . | quote }}
        {{- end }}
        resources:
          requests:
            storage: {{ $cache.size }}
  {{- end }}
