# Three pods with one rank each. Name an image that has alcoll, NumPy and this folder, then:
#
#   python -c 'import secrets; print(secrets.token_hex(32))' |
#       kubectl create secret generic train --from-file=secret=/dev/stdin
#   kubectl apply -f examples/kubernetes.yaml
#   kubectl logs -f -l job-name=train
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  # Headless, so that pod 0 has the name train-0.train.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  # Both are WORLD_SIZE.
  completions: 3
  parallelism: 3
  # A new pod cannot join ranks that have started.
  backoffLimit: 0
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      containers:
        - name: rank
          image: registry.example.com/train:latest
          command: [python, examples/allreduce.py]
          env:
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: WORLD_SIZE
              value: "3"
            - name: MASTER_ADDR
              value: train-0.train
            - name: MASTER_PORT
              value: "29500"
            - name: ALCOLL_SECRET
              valueFrom:
                secretKeyRef:
                  name: train
                  key: secret
