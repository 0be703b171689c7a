# One job on a cluster of its own, for KubeRay 1.6 or later. Replace each YOUR_..., then:
# kubectl apply -f cluster/kuberay/rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: dist-rec-tune
spec:
  entrypoint: python -m dist_rec.tune tafa
  backoffLimit: 2  # a second try goes on from the first one's trials
  shutdownAfterJobFinishes: true
  submitterPodTemplate:  # KubeRay's default one runs this image without the account that may pull it
    spec:
      serviceAccountName: YOUR_SERVICE_ACCOUNT
      restartPolicy: Never
      containers:
        - name: ray-job-submitter
          image: YOUR_REGISTRY/dist-rec:0.1.0
          resources:
            limits: {cpu: "1", memory: 1Gi}
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      idleTimeoutSeconds: 600
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams:
        num-gpus: "0"  # on a GPU node, the image would show the head GPUs that belong to other pods
      template:
        spec:
          serviceAccountName: YOUR_SERVICE_ACCOUNT  # one that may use the bucket and pull the image
          containers:
            - name: ray-head
              image: YOUR_REGISTRY/dist-rec:0.1.0
              env:
                - {name: DIST_REC_STORAGE, value: "s3://YOUR_BUCKET/dist_rec"}
                # What the cluster can grow to, which KubeRay does not tell a job. Keep it true to the groups.
                - name: DIST_REC_NODES
                  value: '[{"CPU": 4, "count": 1}, {"CPU": 32, "GPU": 4, "count": 8}]'
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: YOUR_SERVICE_ACCOUNT
            restartPolicy: Never  # the autoscaler replaces a failed pod, and loses track of one that restarts
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: YOUR_REGISTRY/dist-rec:0.1.0
                env:
                  - {name: DIST_REC_STORAGE, value: "s3://YOUR_BUCKET/dist_rec"}
                resources:
                  limits: {cpu: "32", memory: 128Gi, nvidia.com/gpu: "4"}
