# Hosts of your own that have Docker, NVIDIA's container toolkit and one shared folder.
# docs/clouds.md says how to prepare them. Replace each YOUR_..., then: ray up cluster/on_premises.yaml
# Ray finds each host's GPUs. Its other ports are open to the hosts' network, and need the token.
cluster_name: dist-rec
auth_mode: token

provider:
  type: local
  head_ip: YOUR_HEAD
  worker_ips: [YOUR_FIRST_WORKER, YOUR_SECOND_WORKER]
auth:
  ssh_user: YOUR_USER
  ssh_private_key: ~/.ssh/YOUR_KEY  # without a passphrase: the head gets a copy, to start the workers

docker:
  image: YOUR_REGISTRY/dist-rec:0.1.0
  container_name: dist-rec
  pull_before_run: true
  run_options:
    - --volume /YOUR_SHARED_FOLDER:/shared  # the container's user has the id 1000, and must be able to write
    - --env DIST_REC_STORAGE=/shared/dist_rec
    - --ulimit nofile=65536:65536
    - --group-add "$(id -g)"  # to read the token

# These run on each host, before its container starts.
initialization_commands:
  # Ray mounts the token for its owner alone, and the container's user has the id 1000. So the owner's group,
  # which the container joins, may read it, inside a folder that is closed to the host's other users.
  - >-
    chmod 700 /tmp/ray_tmp_mount && chgrp "$(id -g)" /tmp/ray_tmp_mount/*/~/.ray/auth_token
    && chmod 640 /tmp/ray_tmp_mount/*/~/.ray/auth_token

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
