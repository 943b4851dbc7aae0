# A Ray cluster of machines that you own. Fill in the three names in capitals, then, in this folder:
#
#   ray up cluster.yaml
#   ray submit cluster.yaml examples/digits.py
#
# Each machine needs rsync and the same python3 (3.11 or newer, with venv). See docs/clusters.md.
cluster_name: raytrainer

provider:
  type: local
  head_ip: HEAD_ADDRESS
  worker_ips: [WORKER_ADDRESS] # Any number, or none. The head trains too.

auth:
  ssh_user: LOGIN
  # It must open every machine without a passphrase. The head gets a copy, to set up the others.
  ssh_private_key: ~/.ssh/id_ed25519

# `ray up` sends ~/.ray/auth_token to the head, creating it if need be, and the head passes it on.
# Ray 2.52 does not know this key yet.
auth_mode: token

# Not the whole folder: Ray reads every file of a mount to hash it, whatever rsync_exclude says.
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

# With Ray's second autoscaler the other machines never join. And by default `ray job stop` kills
# a job after 3 seconds, which is too few to save a large model. The head goes by the address that
# ssh reached it at: Ray would take that of the default route, which may be another one, or none.
head_start_ray_commands:
  - ray stop
  - >-
    RAY_enable_autoscaler_v2=0 RAY_JOB_STOP_WAIT_TIME_S=120
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
    --node-ip-address=$(echo $SSH_CONNECTION | cut -d' ' -f3)
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
