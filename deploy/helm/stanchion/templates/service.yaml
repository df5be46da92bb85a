apiVersion: v1
kind: Service
metadata:
  name: {{ include "stanchion.name" . }}
  labels: {{- include "stanchion.labels" . | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "stanchion.selector" . | nindent 4 }}
  ports:
    - name: http
      port: {{ .Values.service.port }}
      targetPort: http
