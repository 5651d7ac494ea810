apiVersion: v1
kind: Service
metadata:
  name: streamkm
spec:
  ports:
    - {name: http, port: 9464, targetPort: http}
