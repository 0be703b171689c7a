# Each night, add the day before's rows to a model. Servers take the new version by themselves.
# An update runs on one machine, so it needs no Ray cluster. Replace each YOUR_..., then:
# kubectl apply -f cluster/kuberay/nightly_update.yaml
apiVersion: batch/v1
kind: CronJob
metadata:
  name: dist-rec-update
spec:
  schedule: "0 3 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid  # an object store has no lock for two updates of one model
  jobTemplate:
    spec:
      backoffLimit: 1  # the same rows twice change nothing
      template:
        spec:
          serviceAccountName: YOUR_SERVICE_ACCOUNT  # one that may write to the bucket and pull the image
          restartPolicy: Never
          containers:
            - name: update
              image: YOUR_REGISTRY/dist-rec:0.1.0
              command: [sh, -c]
              args:
                - >-
                  python -m dist_rec.update run=s3://YOUR_BUCKET/dist_rec/runs/YOUR_RUN
                  data=s3://YOUR_BUCKET/events/`date -u -d yesterday +%F`
                  items=s3://YOUR_BUCKET/catalogue.parquet
              env:
                - {name: DIST_REC_STORAGE, value: "s3://YOUR_BUCKET/dist_rec"}
              resources:
                limits: {cpu: "8", memory: 32Gi}
