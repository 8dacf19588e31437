apiVersion: networking.istio.io/v1
kind: VirtualService
metadata: {name: warmkiln}
spec:
  hosts: [warmkiln]
  http:
    # A retry would reload another replica, and hide the first one's fate.
    - match: [{uri: {exact: /warmkiln.v1.InferenceService/Reload}}]
      route: &replicas [{destination: {host: warmkiln, port: {number: 50051}}}]
      retries: {attempts: 0}
    # No timeout, which is Istio's default. Callers set deadlines.
    - route: *replicas
      retries:
        attempts: 2
        retryOn: connect-failure,refused-stream,reset,unavailable,resource-exhausted
---
apiVersion: networking.istio.io/v1
kind: DestinationRule
metadata: {name: warmkiln}
spec:
  host: warmkiln
  trafficPolicy:
    loadBalancer:
      consistentHash: {httpHeaderName: x-warmkiln-affinity}
    # For a replica that dies, until its probe notices.
    outlierDetection:
      consecutiveGatewayErrors: 3
      consecutive5xxErrors: 0
      interval: 2s
      baseEjectionTime: 10s
      maxEjectionPercent: 50
---
# Istio's own API has no bounded load. This reaches only the callers in its namespace: for all of
# them, apply it in Istio's root namespace too. `service` names the replicas' namespace.
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata: {name: warmkiln-bounded-load}
spec:
  configPatches:
    - applyTo: CLUSTER
      match:
        cluster: {service: warmkiln.warmkiln.svc.cluster.local, portNumber: 50051}
      patch:
        operation: MERGE
        value:
          common_lb_config:
            consistent_hashing_lb_config: {hash_balance_factor: 125}
