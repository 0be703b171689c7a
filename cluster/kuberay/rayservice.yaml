# A model behind HTTP, for KubeRay 1.6 or later. Replace each YOUR_..., then:
# kubectl create secret generic dist-rec-token --from-literal=token=$(openssl rand -hex 16)
# kubectl apply -f cluster/kuberay/rayservice.yaml
# Requests go to port 8000 of the Service dist-rec-model-serve-svc.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: dist-rec-model  # a RayCluster of the same name would claim the same Service for its head
spec:
  # `args` are keys of `dist-rec serve`. For GPUs, add gpus_per_worker here and nvidia.com/gpu to the workers.
  serveConfigV2: |
    http_options:
      keep_alive_timeout_s: 75  # above the load balancer's idle timeout: 60 s on AWS, but 600 s on GCP
    applications:
      - name: dist_rec
        import_path: dist_rec.serve:application
        route_prefix: /
        args:
          run: s3://YOUR_BUCKET/dist_rec/runs/YOUR_RUN
          replicas: 2
          max_replicas: 16
          cpus_per_worker: 1
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams:
        num-cpus: "0"  # replicas belong on the workers, which have the token
        num-gpus: "0"
      template:
        spec:
          serviceAccountName: YOUR_SERVICE_ACCOUNT  # one that may read the bucket and pull the image
          containers:
            - name: ray-head
              image: YOUR_REGISTRY/dist-rec:0.1.0
              env:
                - name: RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH  # closes connections that stall
                  value: dist_rec.server.connections.limit_connections
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: serving
        replicas: 2
        minReplicas: 2
        maxReplicas: 8
        rayStartParams:
          num-cpus: "2"  # two replicas; the other cores are for the proxy and for loading new versions
        template:
          spec:
            serviceAccountName: YOUR_SERVICE_ACCOUNT
            restartPolicy: Never  # the autoscaler replaces a failed pod, and loses track of one that restarts
            containers:
              - name: ray-worker
                image: YOUR_REGISTRY/dist-rec:0.1.0
                env:
                  - name: DIST_REC_TOKEN
                    valueFrom:
                      secretKeyRef: {name: dist-rec-token, key: token}
                  - name: RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH
                    value: dist_rec.server.connections.limit_connections
                resources:
                  limits: {cpu: "4", memory: 16Gi}  # each replica holds two versions while it swaps
