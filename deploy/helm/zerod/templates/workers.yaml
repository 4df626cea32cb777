{{- $claim := .Values.shared.claimName }}
{{- $store := .Values.objectStore | default dict }}
{{- if not (or $claim $store.roots) }}
{{- fail "set objectStore.roots, or shared.claimName to a ReadWriteMany claim, for the jobs' files" }}
{{- end }}
{{- range $name, $set := .Values.workers }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $.Release.Name }}-worker-{{ $name }}
  labels: {{- include "zerod.selector" $ | nindent 4 }}
spec:
  replicas: {{ $set.replicas }}
  # A new pod may need the GPU that an old one holds.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {{- include "zerod.selector" $ | nindent 6 }}
      app.kubernetes.io/component: worker
      zerod/worker-set: {{ $name }}
  template:
    metadata:
      labels: {{- include "zerod.selector" $ | nindent 8 }}
        app.kubernetes.io/component: worker
        zerod/worker-set: {{ $name }}
    spec:
      {{- include "zerod.pod" $ | nindent 6 }}
      {{- with $store.serviceAccountName }}
      serviceAccountName: {{ . }}
      {{- end }}
      terminationGracePeriodSeconds: {{ $.Values.drainSeconds }}
      nodeSelector: {{ toJson ($set.nodeSelector | default dict) }}
      tolerations: {{ toJson ($set.tolerations | default list) }}
      containers:
        - name: worker
          image: {{ include "zerod.image" $ }}{{ $set.imageSuffix }}
          {{- include "zerod.container" $ | nindent 10 }}
          args:
            - worker
            - --coordinator={{ $.Release.Name }}-coordinator:7070
            - --credentials=/secrets/worker
            {{- if $claim }}
            - --root={{ $.Values.shared.mountPath }}
            {{- end }}
            {{- range $store.roots }}
            - {{ printf "--root=%s" . | quote }}
            {{- end }}
            - --device={{ $set.device | default "auto" }}
            - --name=$(POD_NAME)
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: HOME, value: /tmp}
            # Every certificate has this name.
            - {name: ZEROD_SERVER_NAME, value: localhost}
            {{- range $set.env }}
            - {{ toJson . }}
            {{- end }}
          {{- with $store.secretName }}
          envFrom: [{secretRef: {name: {{ . }}}}]
          {{- end }}
          resources: {{ toJson ($set.resources | default dict) }}
          volumeMounts:
            {{- if $claim }}
            - {name: shared, mountPath: {{ $.Values.shared.mountPath }}}
            {{- end }}
            - {name: worker, mountPath: /secrets/worker, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        {{- if $claim }}
        - name: shared
          persistentVolumeClaim: {claimName: {{ $claim }}}
        {{- end }}
        - name: worker
          secret: {secretName: {{ $.Values.secrets.worker }}, defaultMode: 288}
        # It is HOME, and so has the cache of an object store.
        - {name: tmp, emptyDir: {}}
        # NCCL takes 33 MiB for each rank, and a pod would have 64 in all.
        - {name: shm, emptyDir: {medium: Memory}}
{{- end }}
{{- if .Values.networkPolicy }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-workers
  labels: {{- include "zerod.selector" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "zerod.selector" . | nindent 6 }}
      app.kubernetes.io/component: worker
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "zerod.selector" . | nindent 14 }}
              app.kubernetes.io/component: worker
{{- end }}
