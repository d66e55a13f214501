# The Grafana dashboard, which the chart turns into JSON. It reads what the chart's PodMonitors collect.
uid: finetune-operator
title: Fine-tuning
schemaVersion: 39
refresh: 1m
time: {from: now-24h, to: now}
templating:
  list:
    - {name: datasource, type: datasource, query: prometheus}
    - name: namespace
      type: query
      datasource: &prometheus {type: prometheus, uid: "${datasource}"}
      query: label_values(finetune_operator_gpu_hours_total, namespace)
      refresh: 2
      multi: true
      includeAll: true
      allValue: .*
      current: {text: All, value: $__all}
panels:
  - title: Jobs by phase
    type: timeseries
    gridPos: {x: 0, y: 0, w: 8, h: 8}
    datasource: *prometheus
    fieldConfig: {defaults: {unit: short}}
    targets:
      - expr: sum by (phase) (finetune_operator_jobs)
        legendFormat: "{{phase}}"
  - title: GPUs in use
    type: timeseries
    gridPos: {x: 8, y: 0, w: 8, h: 8}
    datasource: *prometheus
    fieldConfig: {defaults: {unit: short}}
    targets:
      - expr: sum by (gpu) (finetune_operator_gpus)
        legendFormat: "{{gpu}}"
  - title: GPU-hours in this period
    type: bargauge
    gridPos: {x: 16, y: 0, w: 8, h: 8}
    datasource: *prometheus
    fieldConfig: {defaults: {unit: short}}
    targets:
      - expr: sum by (namespace) (increase(finetune_operator_gpu_hours_total{namespace=~"$namespace"}[$__range]))
        legendFormat: "{{namespace}}"
        instant: true
  - title: Training loss
    type: timeseries
    gridPos: {x: 0, y: 8, w: 8, h: 8}
    datasource: *prometheus
    fieldConfig: {defaults: {unit: short}}
    targets:
      - expr: max by (namespace, finetune_dev_job) (finetune_trainer_loss{namespace=~"$namespace"})
        legendFormat: "{{namespace}}/{{finetune_dev_job}}"
  - title: Held-out loss
    type: timeseries
    gridPos: {x: 8, y: 8, w: 8, h: 8}
    datasource: *prometheus
    fieldConfig: {defaults: {unit: short}}
    targets:
      - expr: max by (namespace, finetune_dev_job) (finetune_trainer_eval_loss{namespace=~"$namespace"})
        legendFormat: "{{namespace}}/{{finetune_dev_job}}"
  - title: Held-out score
    type: timeseries
    gridPos: {x: 16, y: 8, w: 8, h: 8}
    datasource: *prometheus
    fieldConfig: {defaults: {unit: short}}
    targets:
      - expr: max by (namespace, finetune_dev_job) (finetune_trainer_eval_score{namespace=~"$namespace"})
        legendFormat: "{{namespace}}/{{finetune_dev_job}}"
  - title: Time left
    type: timeseries
    gridPos: {x: 0, y: 24, w: 8, h: 8}
    datasource: *prometheus
    fieldConfig: {defaults: {unit: s}}
    targets:
      - expr: max by (namespace, finetune_dev_job) (finetune_trainer_remaining_seconds{namespace=~"$namespace"})
        legendFormat: "{{namespace}}/{{finetune_dev_job}}"
  - title: Tokens a second
    type: timeseries
    gridPos: {x: 0, y: 16, w: 8, h: 8}
    datasource: *prometheus
    fieldConfig: {defaults: {unit: short}}
    targets:
      - expr: max by (namespace, finetune_dev_job) (finetune_trainer_tokens_per_second{namespace=~"$namespace"})
        legendFormat: "{{namespace}}/{{finetune_dev_job}}"
  - title: MFU
    type: timeseries
    gridPos: {x: 8, y: 16, w: 8, h: 8}
    datasource: *prometheus
    fieldConfig: {defaults: {unit: percentunit}}
    targets:
      - expr: max by (namespace, finetune_dev_job) (finetune_trainer_mfu_ratio{namespace=~"$namespace"})
        legendFormat: "{{namespace}}/{{finetune_dev_job}}"
  - title: Attempts that ended early, each hour
    type: timeseries
    gridPos: {x: 16, y: 16, w: 8, h: 8}
    datasource: *prometheus
    fieldConfig: {defaults: {unit: short}}
    targets:
      - expr: sum by (reason) (increase(finetune_operator_attempts_ended_total{reason!="Done"}[1h]))
        legendFormat: "{{reason}}"
