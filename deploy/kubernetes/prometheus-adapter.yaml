# Helm values for prometheus-adapter, which offers the autoscaler its metric.
rules:
  custom:
    - seriesQuery: warmkiln_requests{namespace!="",pod!=""}
      resources:
        overrides: {namespace: {resource: namespace}, pod: {resource: pod}}
      name: {as: warmkiln_requests}
      metricsQuery: sum by (<<.GroupBy>>) (avg_over_time(warmkiln_requests{<<.LabelMatchers>>}[1m]))
