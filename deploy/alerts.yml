# Prometheus rules. docs/deployment.md describes the metrics.
groups:
  - name: shardrec
    rules:
      - alert: ShardrecScheduledJobFailed
        expr: max by (model) (shardrec_schedule_failed) == 1
        labels: {severity: warning}
        annotations:
          summary: "The last scheduled job of {{ $labels.model }} failed. `shardrec jobs list` says why."
      - alert: ShardrecScheduledJobRefused
        expr: max by (model) (shardrec_schedule_refused) == 1
        labels: {severity: warning}
        annotations:
          summary: "The scheduled job of {{ $labels.model }} was refused. The schedule's `error` says why."
      - alert: ShardrecScheduledJobHeld
        expr: max by (model) (shardrec_schedule_held) == 1
        labels: {severity: warning}
        annotations:
          summary: "The last scheduled version of {{ $labels.model }} is held. Its result's `held` says why."
      # For a schedule that runs at least weekly. It also shows jobs that never leave the queue.
      - alert: ShardrecLiveVersionOld
        expr: min by (model) (shardrec_model_age_seconds) > 8 * 86400 and on (model) shardrec_schedule_failed
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} has a schedule, but its live version is more than 8 days old."
      - alert: ShardrecVersionRefused
        expr: shardrec_model_refused == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot load the live version of {{ $labels.model }}."
      - alert: ShardrecScoresDrifting
        expr: min by (model) (shardrec_score_drift) > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The scores of {{ $labels.model }} have drifted. shardrec_feature_drift may show why."
      - alert: ShardrecLiveDataBehind
        expr: shardrec_live_lag_seconds > 60
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is over a minute behind the live data of {{ $labels.model }}."
      - alert: ShardrecDatabaseDown
        expr: shardrec_live_database_up == 0 or shardrec_job_database_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot use its database."
      - alert: ShardrecServerDown
        expr: up{job="shardrec"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer."
