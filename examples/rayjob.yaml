# A KubeRay job that starts GPU pods when the run asks for them. This file has NEVER BEEN RUN
# on Kubernetes. Fill in the names in capitals, then:
#
#   kubectl apply -f examples/rayjob.yaml
#
# IMAGE: has raytrainer, scikit-learn and a CUDA build of torch, and this folder as /app/examples.
# ACCOUNT: a service account that may use the bucket.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raytrainer-digits
spec:
  # The GPU group starts empty, so the device must be named. The name makes a retry resume.
  entrypoint: >-
    python /app/examples/digits.py --workers 2 --device cuda
    --name digits --storage-path s3://BUCKET/runs
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  runtimeEnvYAML: |
    env_vars:
      MLFLOW_TRACKING_URI: MLFLOW_URL
  rayClusterSpec:
    enableInTreeAutoscaling: true
    # Keep this off spot nodes: the driver runs here, and the run ends if the driver is lost.
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # Keeps workers off the head pod.
      template:
        spec:
          serviceAccountName: ACCOUNT
          containers:
            - name: ray-head
              image: IMAGE
              env:
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "120"}
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: ACCOUNT
            terminationGracePeriodSeconds: 120
            containers:
              - name: ray-worker
                image: IMAGE
                resources:
                  limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
                # An eviction becomes a drain, and the pod stays until its workers have left.
                lifecycle:
                  preStop:
                    exec:
                      command:
                        - bash
                        - -lc
                        - >-
                          ray drain-node --reason=DRAIN_NODE_REASON_PREEMPTION
                          --reason-message=eviction --deadline-remaining-seconds=110;
                          while pgrep -f '^ray::TrainWorker' > /dev/null; do sleep 1; done
