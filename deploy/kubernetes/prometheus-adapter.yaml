# Helm values for prometheus-adapter, which offers the autoscaler its metrics.
rules:
  custom:
    - seriesQuery: warmkiln_requests{namespace!="",pod!=""}
      resources:
        overrides: {namespace: {resource: namespace}, pod: {resource: pod}}
      name: {as: warmkiln_requests}
      metricsQuery: sum by (<<.GroupBy>>) (avg_over_time(warmkiln_requests{<<.LabelMatchers>>}[1m]))
  external:
    # Every replica reports the whole fleet's count. One that has lost the database has an old one.
    - seriesQuery: warmkiln_jobs_waiting{namespace!=""}
      resources:
        overrides: {namespace: {resource: namespace}}
      name: {as: warmkiln_jobs_waiting}
      metricsQuery: >-
        sum(max by (caller) (warmkiln_jobs_waiting{<<.LabelMatchers>>}
        and ignoring (caller) warmkiln_jobs_up{<<.LabelMatchers>>} == 1))
