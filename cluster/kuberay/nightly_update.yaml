# Each night, add the new rows to a model. Servers take the new version by themselves.
# An update runs on one machine, so it needs no Ray cluster. Replace each YOUR_..., then:
# kubectl apply -f cluster/kuberay/nightly_update.yaml
apiVersion: batch/v1
kind: CronJob
metadata:
  name: dist-rec-update
spec:
  schedule: "0 3 * * *"
  timeZone: Etc/UTC
  startingDeadlineSeconds: 43200  # a start that was missed is made up for half a day
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      activeDeadlineSeconds: 21600  # or one stuck pod would block every later night
      backoffLimit: 1
      template:
        spec:
          serviceAccountName: YOUR_SERVICE_ACCOUNT  # one that may write to the bucket and pull the image
          restartPolicy: Never
          containers:
            - name: update
              image: YOUR_REGISTRY/dist-rec:0.1.0
              command: [python, -m, dist_rec.update]
              args:
                - run=s3://YOUR_BUCKET/dist_rec/runs/YOUR_RUN
                # The folder of all days. Rows that the model has are skipped, so a missed night is made up.
                - data=s3://YOUR_BUCKET/events
                - items=s3://YOUR_BUCKET/catalogue.parquet
              env:
                - {name: DIST_REC_STORAGE, value: "s3://YOUR_BUCKET/dist_rec"}
              resources:
                limits: {cpu: "8", memory: 32Gi}
