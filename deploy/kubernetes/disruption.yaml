apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: streamkm
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: streamkm}
