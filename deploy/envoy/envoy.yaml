# Port 50051 leads to every address that `warmkiln-replicas` resolves to, and 8080 to their gateways.
# Port 50052 leads to the cache, for a pipeline that cannot reach it directly.
admin:
  address:
    socket_address: {address: 127.0.0.1, port_value: 9901}

static_resources:
  listeners:
    - name: inference
      address:
        socket_address: {address: 0.0.0.0, port_value: 50051}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: inference
                preserve_external_request_id: true
                # Unary Generate is silent until its images are done.
                stream_idle_timeout: 3600s
                http_filters: &router
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
                route_config:
                  virtual_hosts:
                    - name: inference
                      domains: ["*"]
                      # A request can be retried only if it was kept. This is max_request_size.
                      request_body_buffer_limit: 67108864
                      routes:
                        # A retry would reload another replica, and hide the first one's fate.
                        - match: {path: /warmkiln.v1.InferenceService/Reload}
                          route: {cluster: replicas, timeout: 0s}
                        # Its idempotency key is optional, and Envoy cannot see it. So it is
                        # retried only if no replica has read it, and cannot become two jobs.
                        - match: {path: /warmkiln.v1.InferenceService/SubmitJob}
                          route:
                            cluster: replicas
                            timeout: 0s
                            max_stream_duration: &deadline {grpc_timeout_header_max: 0s}
                            retry_policy: &if_unread
                              retry_on: connect-failure,refused-stream
                              num_retries: 2
                              host_selection_retry_max_attempts: 8
                              retry_host_predicate: &elsewhere
                                - name: envoy.retry_host_predicates.previous_hosts
                                  typed_config:
                                    "@type": type.googleapis.com/envoy.extensions.retry.host.previous_hosts.v3.PreviousHostsPredicate
                        - match: {path: /warmkiln.v1.InferenceService/WatchJob}
                          route:
                            cluster: watched
                            timeout: 0s
                            max_stream_duration: *deadline
                            # Only until a reply has begun. After that the client must retry.
                            retry_policy: &if_unanswered
                              retry_on: connect-failure,refused-stream,reset,unavailable,resource-exhausted
                              num_retries: 2
                              host_selection_retry_max_attempts: 8
                              retry_host_predicate: *elsewhere
                        - match: {prefix: /}
                          route:
                            cluster: replicas
                            # The default of 15 s would cut most requests. Callers set deadlines.
                            timeout: 0s
                            max_stream_duration: *deadline
                            hash_policy:
                              - header: {header_name: x-warmkiln-affinity}
                            retry_policy: *if_unanswered

    - name: gateway
      address:
        socket_address: {address: 0.0.0.0, port_value: 8080}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: gateway
                preserve_external_request_id: true
                request_headers_timeout: 10s
                stream_idle_timeout: 3600s
                http_filters: *router
                route_config:
                  virtual_hosts:
                    - name: gateway
                      domains: ["*"] # the gateways check the name against their http_hosts
                      request_body_buffer_limit: 67108864
                      routes:
                        # With no key, a second try could make a second job.
                        - match:
                            path: /v1/jobs
                            headers:
                              - {name: ":method", string_match: {exact: POST}}
                              - {name: idempotency-key, present_match: false}
                          route: {cluster: gateways, timeout: 0s, retry_policy: *if_unread}
                        - match: {prefix: /}
                          route:
                            cluster: gateways
                            timeout: 0s
                            retry_policy:
                              retry_on: connect-failure,reset,retriable-status-codes
                              retriable_status_codes: [429, 503]
                              num_retries: 2
                              host_selection_retry_max_attempts: 8
                              retry_host_predicate: *elsewhere

    - name: cache
      address:
        socket_address: {address: 0.0.0.0, port_value: 50052}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: cache
                preserve_external_request_id: true
                http_filters: *router
                route_config:
                  virtual_hosts:
                    - name: cache
                      domains: ["*"]
                      routes:
                        # A wait for a build lasts as long as the build. Replicas do the retrying.
                        - match: {prefix: /}
                          route: {cluster: cache, timeout: 0s}

  clusters:
    - name: replicas
      cluster_type: &dns
        name: envoy.cluster.dns
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.clusters.dns.v3.DnsCluster
          dns_lookup_family: V4_PREFERRED
          dns_refresh_rate: 2s
      connect_timeout: 2s
      load_assignment:
        cluster_name: replicas
        endpoints: &replicas
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: warmkiln-replicas, port_value: 50051}
      typed_extension_protocol_options: &http2
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config:
            http2_protocol_options:
              # Finds a node that has vanished. The servers allow a ping every 10 s.
              connection_keepalive: {interval: 30s, timeout: 20s}
      lb_policy: MAGLEV
      common_lb_config:
        # A replica with over 1.25 times its share of open calls is passed over.
        consistent_hashing_lb_config: {hash_balance_factor: 125}
        # By default, Envoy also sends to those that are not ready once half of them are not.
        healthy_panic_threshold: {value: 0}
        # By default, a change of health may wait a second before it moves any call.
        update_merge_window: 0s
      health_checks: &serving
        - grpc_health_check: {service_name: warmkiln.v1.InferenceService}
          timeout: 5s
          interval: 2s
          no_traffic_interval: 2s
          unhealthy_threshold: 2
          healthy_threshold: 1
      ignore_health_on_host_removal: true
      circuit_breakers: &limits
        # The default of 3 retries at once is too few for the calls of one lost replica.
        thresholds:
          - {max_connections: 16384, max_requests: 16384, max_pending_requests: 16384, max_retries: 1024}

    # The same replicas. A watcher stays long and uses no device, so it must not count as their load.
    - name: watched
      cluster_type: *dns
      connect_timeout: 2s
      load_assignment: {cluster_name: watched, endpoints: *replicas}
      typed_extension_protocol_options: *http2
      lb_policy: LEAST_REQUEST
      common_lb_config: &only_if_ready {healthy_panic_threshold: {value: 0}, update_merge_window: 0s}
      health_checks: *serving
      ignore_health_on_host_removal: true
      circuit_breakers: *limits

    - name: gateways
      cluster_type: *dns
      connect_timeout: 2s
      load_assignment:
        cluster_name: gateways
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: warmkiln-replicas, port_value: 8080}
                  health_check_config: {port_value: 9090}
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http_protocol_options: {}}
          # A gateway closes an idle connection after 5 s, which could cut a request on its way.
          common_http_protocol_options: {idle_timeout: 3s}
      lb_policy: LEAST_REQUEST
      common_lb_config: *only_if_ready
      health_checks:
        - http_health_check: {path: /readyz}
          timeout: 5s
          interval: 2s
          no_traffic_interval: 2s
          unhealthy_threshold: 2
          healthy_threshold: 1
      ignore_health_on_host_removal: true
      circuit_breakers: *limits

    - name: cache
      cluster_type: *dns
      connect_timeout: 2s
      load_assignment:
        cluster_name: cache
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: warmkiln-cache, port_value: 50052}
      typed_extension_protocol_options: *http2
