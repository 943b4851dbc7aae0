# A Ray cluster of machines that you own. Fill in the three names in capitals, then, in this folder:
#
#   ray up cluster.yaml
#   ray submit cluster.yaml examples/digits.py
#
# Each machine needs rsync and the same python3 (3.11 or newer, with venv). See docs/multi-gpu.md.
cluster_name: raytrainer

provider:
  type: local
  head_ip: HEAD_ADDRESS
  worker_ips: [WORKER_ADDRESS] # Any number, or none. The head trains too.

auth:
  ssh_user: LOGIN
  # The key must log in to every machine without a passphrase. The head gets a copy, with which it
  # sets up the other machines.
  ssh_private_key: ~/.ssh/id_ed25519

# `ray up` sends ~/.ray/auth_token to the head, creating it if need be, and the head passes it on.
# Ray 2.52 does not know this key yet.
auth_mode: token

# Mount only what is needed: Ray hashes every file of a mount, even those in rsync_exclude.
file_mounts:
  ~/raytrainer-source/raytrainer: ./raytrainer
  ~/raytrainer-source/pyproject.toml: ./pyproject.toml
  ~/raytrainer-source/README.md: ./README.md
rsync_exclude: [__pycache__]

# `ray submit` runs the `python` that ~/.bashrc leaves on the path.
setup_commands:
  - test -x ~/raytrainer-env/bin/pip || python3 -m venv ~/raytrainer-env
  - grep -qs raytrainer-env ~/.bashrc || printf '\n. ~/raytrainer-env/bin/activate\n' >> ~/.bashrc

# Add your script's packages to both `pip install` lines; scikit-learn is for the examples.
# The other machines take the head's versions, since Ray and pickle need them to be equal.
head_setup_commands:
  - pip install --quiet ~/raytrainer-source scikit-learn
  - pip list --format=freeze --exclude raytrainer > ~/raytrainer-source/versions.txt
cluster_synced_files: [~/raytrainer-source/versions.txt]
worker_setup_commands:
  - pip install --quiet -c ~/raytrainer-source/versions.txt ~/raytrainer-source scikit-learn

# Autoscaler v2 is off, because the other machines never join under it.
# By default `ray job stop` kills a job after 3 seconds, which is too short to save a large model.
# The head uses the address at which ssh reached it. Ray would otherwise use the default route's
# address, which may be a different one or missing.
head_start_ray_commands:
  - ray stop
  - >-
    RAY_enable_autoscaler_v2=0 RAY_JOB_STOP_WAIT_TIME_S=120
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
    --node-ip-address=$(echo $SSH_CONNECTION | cut -d' ' -f3)
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
