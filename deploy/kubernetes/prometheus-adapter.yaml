# Values for the Helm chart prometheus-adapter. This file is not a manifest.
rules:
  external:
    - seriesQuery: model:stayline_slots_in_use:ratio
      resources: {namespaced: false}
      name: {matches: ^.*$, as: stayline_slots_in_use}
      metricsQuery: max by (model) (<<.Series>>{<<.LabelMatchers>>})
    - seriesQuery: model:stayline_queue_wait_seconds:max1m
      resources: {namespaced: false}
      name: {matches: ^.*$, as: stayline_queue_wait_seconds}
      metricsQuery: max by (model) (<<.Series>>{<<.LabelMatchers>>})
