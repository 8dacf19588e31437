version: v2
modules:
  - path: protos
lint:
  use:
    - STANDARD
    - COMMENTS
  # Upscale answers as Generate does, and the calls on a job with the job.
  ignore_only:
    RPC_REQUEST_RESPONSE_UNIQUE: [protos/warmkiln/v1/inference.proto]
    RPC_RESPONSE_STANDARD_NAME: [protos/warmkiln/v1/inference.proto]
breaking:
  use:
    - FILE
