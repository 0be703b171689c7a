# A CPU head, and up to eight nodes of four L4 GPUs that start when a job asks for them.
# Run gcp_setup.sh first, as docs/clouds.md shows. Replace each YOUR_..., then: ray up cluster/gcp.yaml
cluster_name: dist-rec
auth_mode: token
max_workers: 8
idle_timeout_minutes: 10

provider:
  type: gcp
  project_id: YOUR_PROJECT
  region: us-central1
  availability_zone: us-central1-a
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

docker:
  image: us-central1-docker.pkg.dev/YOUR_PROJECT/dist-rec/dist-rec:0.1.0
  container_name: dist-rec
  pull_before_run: false  # pull only a missing image: a second `ray up` does not renew the registry's login
  run_options:
    - --env DIST_REC_STORAGE=gs://YOUR_BUCKET/dist_rec
    - --ulimit nofile=65536:65536
    - --group-add "$(id -g)"  # to read the token

head_node_type: head
available_node_types:
  # dist_rec reads `resources` to learn what the cluster can grow to. Keep them true to the machine type.
  head:
    resources: {CPU: 8}
    max_workers: 0
    node_config:
      machineType: n2-standard-8
      disks: &disks
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 300
            # G2 machines take neither the default disk type, pd-standard, nor a Deep Learning VM image.
            diskType: zones/us-central1-a/diskTypes/pd-balanced
            sourceImage: projects/ubuntu-os-accelerator-images/global/images/family/ubuntu-accelerator-2404-amd64-with-nvidia-580
  gpu:
    resources: {CPU: 48, GPU: 4}
    min_workers: 0
    max_workers: 8
    docker:
      # Without this, a node that lacks NVIDIA's driver joins the cluster and offers GPUs that it cannot use.
      worker_run_options: [--gpus all]
    node_config:
      machineType: g2-standard-48
      disks: *disks
      serviceAccounts:  # `ray up` chooses the head's
        - email: dist-rec-worker@YOUR_PROJECT.iam.gserviceaccount.com
          scopes: [https://www.googleapis.com/auth/cloud-platform]
      scheduling:
        onHostMaintenance: TERMINATE
        # For spot instances, uncomment:
        # preemptible: true

# These run on each host, before its container starts.
initialization_commands:
  # Ray mounts the token for its owner alone, and the container's user has the id 1000. So the owner's group,
  # which the container joins, may read it, inside a folder that is closed to the host's other users.
  - >-
    chmod 700 /tmp/ray_tmp_mount && chgrp "$(id -g)" /tmp/ray_tmp_mount/*/~/.ray/auth_token
    && chmod 640 /tmp/ray_tmp_mount/*/~/.ray/auth_token
  # The disk image has NVIDIA's driver. This adds Docker and NVIDIA's container toolkit, where they are missing.
  - |
    set -eo pipefail
    if ! command -v docker || ! command -v nvidia-ctk; then
      cloud-init status --wait || true
      source=https://nvidia.github.io/libnvidia-container
      curl -fsSL --retry 5 $source/gpgkey | sudo tee /etc/apt/keyrings/nvidia.asc >/dev/null
      echo "deb [signed-by=/etc/apt/keyrings/nvidia.asc] $source/stable/deb/amd64 /" |
        sudo tee /etc/apt/sources.list.d/nvidia-container-toolkit.list
      # A new machine's own updates can hold apt's locks.
      for try in $(seq 30); do sudo apt-get update && break; sleep 10; done
      sudo DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -y \
        docker.io nvidia-container-toolkit
      sudo systemctl restart docker
    fi
    sudo usermod -aG docker "$USER"
    sudo chown "$USER" /var/run/docker.sock  # Ray's open SSH connection does not see the new group
  - >-
    curl -fsS -H Metadata-Flavor:Google
    http://metadata.google.internal/computeMetadata/v1/instance/service-accounts/default/token
    | python3 -c 'import json, sys; print(json.load(sys.stdin)["access_token"])'
    | docker login --username oauth2accesstoken --password-stdin us-central1-docker.pkg.dev

# The image has everything.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

# These run inside the container. The dashboard listens on loopback; `ray dashboard` reaches it over SSH.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
