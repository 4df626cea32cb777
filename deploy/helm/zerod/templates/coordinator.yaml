apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-coordinator
  labels: {{- include "zerod.selector" . | nindent 4 }}
spec:
  type: {{ .Values.coordinator.serviceType }}
  selector: {{- include "zerod.selector" . | nindent 4 }}
    app.kubernetes.io/component: coordinator
  ports:
    - {name: grpc, port: 7070}
    - {name: https, port: 7071}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}-coordinator
  labels: {{- include "zerod.selector" . | nindent 4 }}
spec:
  replicas: 1
  serviceName: {{ .Release.Name }}-coordinator
  selector:
    matchLabels: {{- include "zerod.selector" . | nindent 6 }}
      app.kubernetes.io/component: coordinator
  template:
    metadata:
      labels: {{- include "zerod.selector" . | nindent 8 }}
        app.kubernetes.io/component: coordinator
    spec:
      {{- include "zerod.pod" . | nindent 6 }}
      nodeSelector: {{ toJson .Values.coordinator.nodeSelector }}
      tolerations: {{ toJson .Values.coordinator.tolerations }}
      containers:
        - name: coordinator
          image: {{ include "zerod.image" . }}
          {{- include "zerod.container" . | nindent 10 }}
          # The volume's own root may hold lost+found.
          args: [serve, --credentials=/secrets/coordinator, --state=/state/db, "--listen=0.0.0.0:7070", "--http=0.0.0.0:7071"]
          ports:
            - {name: grpc, containerPort: 7070}
            - {name: https, containerPort: 7071}
          # Kubernetes' own gRPC probe has no TLS.
          {{- $probe := `exec: {command: [zerod, workers, --credentials=/secrets/viewer, "--coordinator=localhost:7070"]}` }}
          startupProbe: {tcpSocket: {port: grpc}, periodSeconds: 2, failureThreshold: 150}
          readinessProbe: { {{- $probe }}, periodSeconds: 10, timeoutSeconds: 10}
          livenessProbe: { {{- $probe }}, periodSeconds: 30, timeoutSeconds: 20, failureThreshold: 4}
          resources: {{ toJson .Values.coordinator.resources }}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: coordinator, mountPath: /secrets/coordinator, readOnly: true}
            - {name: viewer, mountPath: /secrets/viewer, readOnly: true}
      volumes:
        - name: coordinator
          secret: {secretName: {{ .Values.secrets.coordinator }}, defaultMode: 288}
        - name: viewer
          secret: {secretName: {{ .Values.secrets.viewer }}, defaultMode: 288}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.coordinator.storage.className }}
        storageClassName: {{ . }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.coordinator.storage.size }}}
