# A small head on AWS that starts spot GPU machines when a run asks for them. This file is checked
# against Ray's schema, but has never been launched. Fill in the names in capitals, then, in the
# repository's top folder:
#
#   pip install boto3
#   ray up examples/aws.yaml
#   ray submit examples/aws.yaml examples/digits.py -- --workers 2 --storage-path s3://BUCKET/runs
#   ray down examples/aws.yaml
#
# IMAGE_ID: an image with NVIDIA's driver, rsync and python3 (3.11 or newer, with venv). The one
#   that Ray would choose is too old.
# HEAD_PROFILE: an instance profile that may use the bucket, start and end EC2 instances, and pass
#   the workers' role to them (iam:PassRole).
# WORKER_PROFILE: an instance profile that may use the bucket. Rank 0 writes the checkpoints.
cluster_name: raytrainer
max_workers: 4
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a,us-west-2b,us-west-2c # More zones offer more spot capacity.
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu
auth_mode: token # Ray 2.52 does not know this key yet.

head_node_type: head
available_node_types:
  # Not a spot instance: the driver runs here, and the run ends if the driver is lost.
  head:
    resources: {CPU: 0} # Keeps workers off the head node.
    max_workers: 0
    node_config:
      InstanceType: m6i.xlarge
      ImageId: IMAGE_ID
      IamInstanceProfile: {Name: HEAD_PROFILE}
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 150, VolumeType: gp3}
  gpu:
    resources: {CPU: 4, GPU: 1}
    min_workers: 0
    max_workers: 4
    node_config:
      InstanceType: g5.xlarge
      ImageId: IMAGE_ID
      IamInstanceProfile: {Name: WORKER_PROFILE}
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk

# The installation is that of cluster.yaml, which explains it.
file_mounts:
  ~/raytrainer-source/raytrainer: ./raytrainer
  ~/raytrainer-source/pyproject.toml: ./pyproject.toml
  ~/raytrainer-source/README.md: ./README.md
  ~/spot_notice.py: ./examples/spot_notice.py
rsync_exclude: [__pycache__]
setup_commands:
  - test -x ~/raytrainer-env/bin/pip || python3 -m venv ~/raytrainer-env
  - grep -qs raytrainer-env ~/.bashrc || printf '\n. ~/raytrainer-env/bin/activate\n' >> ~/.bashrc
head_setup_commands:
  - pip install --quiet ~/raytrainer-source scikit-learn boto3
  - pip list --format=freeze --exclude raytrainer > ~/raytrainer-source/versions.txt
cluster_synced_files: [~/raytrainer-source/versions.txt]
worker_setup_commands:
  - pip install --quiet -c ~/raytrainer-source/versions.txt ~/raytrainer-source scikit-learn

# Ray's first autoscaler, as in cluster.yaml: the one with which this installation is tested.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; RAY_enable_autoscaler_v2=0 RAY_JOB_STOP_WAIT_TIME_S=120
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
  # AWS sends its spot notice only to the machine. This turns it into a drain, which the run sees.
  - setsid -f python ~/spot_notice.py --address=$RAY_HEAD_IP:6379 < /dev/null &> ~/spot_notice.log
