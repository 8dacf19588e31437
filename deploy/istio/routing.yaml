apiVersion: networking.istio.io/v1
kind: VirtualService
metadata: {name: warmkiln}
spec:
  hosts: [warmkiln]
  http:
    # The gateway. A submit with no idempotency key could become two jobs at a second try.
    - match: [{port: 8080, headers: {idempotency-key: {regex: .+}}}]
      route: &gateways [{destination: {host: warmkiln, port: {number: 8080}}}]
      retries: &if_refused {attempts: 2, retryOn: "connect-failure,reset,429,503"}
    - match: [{port: 8080, method: {exact: POST}, uri: {exact: /v1/jobs}}]
      route: *gateways
      retries: &if_unread {attempts: 2, retryOn: "connect-failure,refused-stream"}
    - match: [{port: 8080}]
      route: *gateways
      retries: *if_refused
    # A retry would reload another replica, and hide the first one's fate.
    - match: [{uri: {exact: /warmkiln.v1.InferenceService/Reload}}]
      route: &replicas [{destination: {host: warmkiln, port: {number: 50051}}}]
      retries: {attempts: 0}
    # Its idempotency key is optional, and the mesh cannot see it.
    - match: [{uri: {exact: /warmkiln.v1.InferenceService/SubmitJob}}]
      route: *replicas
      retries: *if_unread
    - match: [{uri: {exact: /warmkiln.v1.InferenceService/WatchJob}}]
      route: [{destination: {host: warmkiln, subset: watched, port: {number: 50051}}}]
      retries: &if_unanswered
        attempts: 2
        retryOn: connect-failure,refused-stream,reset,unavailable,resource-exhausted
    # No timeout, which is Istio's default. Callers set deadlines.
    - route: *replicas
      retries: *if_unanswered
---
apiVersion: networking.istio.io/v1
kind: DestinationRule
metadata: {name: warmkiln}
spec:
  host: warmkiln
  trafficPolicy:
    loadBalancer:
      consistentHash: {httpHeaderName: x-warmkiln-affinity}
    # For a Pod that vanishes, until its probe notices. Replies do not count: while the jobs'
    # database is away, sound replicas answer job calls with UNAVAILABLE.
    outlierDetection: &unreachable
      splitExternalLocalOriginErrors: true
      consecutiveLocalOriginFailures: 3
      consecutive5xxErrors: 0
      interval: 2s
      baseEjectionTime: 10s
      maxEjectionPercent: 50
    portLevelSettings:
      - port: {number: 8080}
        loadBalancer: {simple: LEAST_REQUEST}
        outlierDetection: *unreachable
        # A gateway closes an idle connection after 5 s, which could cut a request on its way.
        connectionPool: {http: {idleTimeout: 3s}}
  # The same replicas. A watcher stays long and uses no device, so it must not count as their load.
  subsets:
    - name: watched
      trafficPolicy: {loadBalancer: {simple: LEAST_REQUEST}}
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
