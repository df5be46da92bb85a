{{- if gt (int .Values.replicaCount) 1 }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "stanchion.name" . }}
  labels: {{- include "stanchion.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "stanchion.selector" . | nindent 6 }}
{{- end }}
