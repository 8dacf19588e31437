# serve run deploy/ray/serve.yaml. Every node needs warmkiln, with the `ray` extra.
grpc_options:
  port: 50051
  grpc_servicer_functions:
    - warmkiln.v1.inference_pb2_grpc.add_InferenceServiceServicer_to_server
    - grpc_health.v1.health_pb2_grpc.add_HealthServicer_to_server

applications:
  - name: warmkiln
    import_path: warmkiln_service.ray_serve:app
    args:
      flags: # those of `warmkiln serve`
        - --cache=warmkiln-cache:50052
        - --model=demo=demo
        - --warmup=128x128
        - --plaintext
        # By default each node would keep its own jobs, which no other could answer for.
        # For jobs, give postgresql://USER@HOST/DATABASE, and add --results-store=s3://BUCKET/PREFIX.
        - --jobs-database=none
    deployments:
      - name: warmkiln
        ray_actor_options: {num_cpus: 4} # its threads follow this; add num_gpus: 1 for a GPU
        autoscaling_config:
          min_replicas: 2
          max_replicas: 10
          target_ongoing_requests: 4
