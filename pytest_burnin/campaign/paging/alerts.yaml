# Prometheus alert rules for the /metrics of `burnin serve`. `burnin page --rules` prints this file.
groups:
  - name: burnin
    rules:
      - alert: BurninOverdue
        expr: burnin_alarm_servers{kind="overdue"}
        labels: {severity: warning}
        annotations:
          summary: '{{ if eq $labels.simulated "true" }}SIMULATED {{ end }}{{ $labels.campaign }}: servers are too long in a stage ({{ $labels.cause }})'
          description: 'Servers: {{ $value }}. Look at `burnin status`, or the dashboard at {{ $labels.instance }}.'
      - alert: BurninPaused
        expr: burnin_alarm_servers{kind="paused"}
        labels: {severity: critical}
        annotations:
          summary: '{{ if eq $labels.simulated "true" }}SIMULATED {{ end }}{{ $labels.campaign }}: a stop rule has paused a level ({{ $labels.cause }})'
          description: 'Look at `burnin status`, or the dashboard at {{ $labels.instance }}.'
      - alert: BurninHold
        expr: burnin_alarm_servers{kind="hold"}
        labels: {severity: critical}
        annotations:
          summary: '{{ if eq $labels.simulated "true" }}SIMULATED {{ end }}{{ $labels.campaign }}: a hold is open ({{ $labels.cause }})'
          description: 'Servers: {{ $value }}. Look at `burnin hold list`, or the dashboard at {{ $labels.instance }}.'
      - alert: BurninStuck
        expr: burnin_alarm_servers{kind="stuck"}
        labels: {severity: warning}
        annotations:
          summary: '{{ if eq $labels.simulated "true" }}SIMULATED {{ end }}{{ $labels.campaign }}: errors have outlasted their retries ({{ $labels.cause }})'
          description: 'Servers: {{ $value }}. Look at `burnin status`, fix it, and then `burnin run --retry`.'
      - alert: BurninDriverQuiet
        # Hung, or else dead. The silence of a runner that ended properly is 0.
        expr: >-
          (burnin_driver_silence_seconds > 300
            or (burnin_driver_silence_seconds > 0 and burnin_driver_running == 0))
          and burnin_work_to_do == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: '{{ if eq $labels.simulated "true" }}SIMULATED {{ end }}{{ $labels.campaign }}: the runner has gone quiet, with work to do'
          description: 'Look at `burnin status`. `burnin run` goes on from where it was.'
      - alert: BurninMetricsGone
        # One campaign of several; or else all, for however long.
        expr: >-
          (max by (job, instance) (up == 0)
            and on (job, instance) max_over_time(burnin_campaign_info[7d]))
          or (absent(burnin_campaign_info) unless on ()
            (up == 0 and on (job, instance) max_over_time(burnin_campaign_info[7d])))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A burn-in campaign's metrics have vanished, so its other alerts cannot fire
          description: Check that `burnin serve` is running, and that Prometheus can reach it.
