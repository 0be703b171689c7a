# A CPU head, and up to eight nodes of four A10G GPUs that start when a job asks for them.
# Deploy aws_setup.yaml first, as docs/clouds.md shows. Replace each YOUR_..., then: ray up cluster/aws.yaml
cluster_name: dist-rec
auth_mode: token
max_workers: 8
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a  # one zone: traffic between zones is slower and is billed
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

docker:
  image: YOUR_ACCOUNT.dkr.ecr.us-west-2.amazonaws.com/dist-rec:0.1.0
  container_name: dist-rec
  pull_before_run: false  # pull only a missing image: a second `ray up` does not renew the registry's login
  run_options:
    - --env DIST_REC_STORAGE=s3://YOUR_BUCKET/dist_rec
    - --ulimit nofile=65536:65536
    - --group-add "$(id -g)"  # to read the token

head_node_type: head
available_node_types:
  # dist_rec reads `resources` to learn what the cluster can grow to. Keep them true to the instance type.
  head:
    resources: {CPU: 8}
    max_workers: 0
    node_config:
      InstanceType: m6i.2xlarge
      ImageId: &image YOUR_AMI  # the Deep Learning Base GPU AMI: Docker, NVIDIA's driver and the AWS CLI
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, VolumeType: gp3}}
      IamInstanceProfile: {Name: dist-rec-head}
  gpu:
    resources: {CPU: 48, GPU: 4}
    min_workers: 0
    max_workers: 8
    docker:
      # Without this, a node that lacks NVIDIA's driver joins the cluster and offers GPUs that it cannot use.
      worker_run_options: [--gpus all]
    node_config:
      InstanceType: g5.12xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      IamInstanceProfile: {Name: dist-rec-worker}
      # For spot instances, uncomment:
      # InstanceMarketOptions: {MarketType: spot}

# These run on each host, before its container starts.
initialization_commands:
  # Ray mounts the token for its owner alone, and the container's user has the id 1000. So the owner's group,
  # which the container joins, may read it, inside a folder that is closed to the host's other users.
  - >-
    chmod 700 /tmp/ray_tmp_mount && chgrp "$(id -g)" /tmp/ray_tmp_mount/*/~/.ray/auth_token
    && chmod 640 /tmp/ray_tmp_mount/*/~/.ray/auth_token
  - >-
    aws ecr get-login-password --region us-west-2
    | docker login --username AWS --password-stdin YOUR_ACCOUNT.dkr.ecr.us-west-2.amazonaws.com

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
