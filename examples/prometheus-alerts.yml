# Prometheus alert rules for rpki-supervisor. Name this file under rule_files in prometheus.yml.
# The first rule expects the scrape job to be called rpki-supervisor.
#
# Routers keep their data for up to two hours without us. So "critical" means that answers are missing or
# will be, and "warning" that a safeguard is in use or gone.
groups:
  - name: rpki-supervisor
    rules:
      - alert: RpkiSupervisorDown
        expr: up{job="rpki-supervisor"} == 0 or rpki_supervisor_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The supervisor at {{ $labels.instance }} is not running, or cannot be scraped.

      - alert: RpkiNoData
        expr: rpki_supervisor_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: There is no usable data, so queries are refused and routers are not updated.

      - alert: RpkiNoHealthyGroup
        expr: rpki_supervisor_healthy == 0 and rpki_supervisor_ready == 1 unless rpki_supervisor_pinned == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The answers come from data that is not healthy. The status says why.

      - alert: RpkiDataAboutToExpire
        expr: >-
          rpki_supervisor_time_left_seconds < 1800 and rpki_supervisor_healthy == 0 and rpki_supervisor_ready == 1
          unless rpki_supervisor_pinned == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No group is healthy, and the data expires in {{ $value | humanizeDuration }}.

      - alert: RpkiSourceUnhealthy
        expr: rpki_supervisor_source_healthy == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The source {{ $labels.source }} is not healthy. The status says why.

      # This does not wait, because the withdrawals are only held for an hour by default.
      - alert: RpkiSourceLostRecords
        expr: rpki_supervisor_incident_missing_vrps{kind="loss"}
        labels: {severity: warning}
        annotations:
          summary: The source {{ $labels.source }} has lost {{ $value }} VRPs. Repair it, or accept the loss if it is real.

      - alert: RpkiHoldEnding
        expr: >-
          rpki_supervisor_incident_end_timestamp_seconds{kind="loss"} - time() < 900
          and ignoring (kind) rpki_supervisor_source_held_records > 0
          and ignoring (kind, source) rpki_supervisor_group_active == 1
        labels: {severity: critical}
        annotations:
          summary: The VRPs that {{ $labels.source }} has lost are held for only {{ $value | humanizeDuration }} more.

      - alert: RpkiSourceCollapsed
        expr: rpki_supervisor_incident{kind="collapse"} == 1
        labels: {severity: warning}
        annotations:
          summary: The source {{ $labels.source }} sends less than half of its usual VRPs, so its updates are refused.

      - alert: RpkiSourceFrozen
        expr: rpki_supervisor_incident{kind="frozen"} == 1
        labels: {severity: warning}
        annotations:
          summary: The VRPs of the source {{ $labels.source }} have stopped changing, while those of the others go on.

      # A validator that has just started may be short for a few minutes.
      - alert: RpkiGroupShort
        expr: rpki_supervisor_incident_missing_vrps{kind="short"}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The group {{ $labels.group }} has {{ $value }} VRPs fewer than another. If that is meant, set partial.

      - alert: RpkiFailoversRepeat
        expr: increase(rpki_supervisor_failovers_total[1h]) > 4.5
        labels: {severity: warning}
        annotations:
          summary: The active group has changed five times or more in an hour. Consider a longer failback_delay.

      - alert: RpkiRtrServerDown
        expr: rpki_supervisor_rtr_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The RTR server is not listening, or cannot serve the newest data.

      # A router that ignores our notifications is in order if it asks once per refresh interval, which is
      # an hour by default. If all of yours heed them, 600 is a better threshold.
      - alert: RpkiRouterBehind
        expr: rpki_supervisor_router_lag_seconds > 3600
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The router {{ $labels.router }} has lacked the newest data for {{ $value | humanizeDuration }}.

      - alert: RpkiRoutersGone
        expr: rpki_supervisor_routers == 0 and avg_over_time(rpki_supervisor_routers[6h]) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Routers used to stay connected, and now none is.

      - alert: RpkiStoreFailing
        expr: rpki_supervisor_store_healthy == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The store cannot be written, so a restart would begin with old data or none.

      - alert: RpkiWatchFailing
        expr: rpki_supervisor_watch_healthy == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A route file or the webhook of the watch {{ $labels.watch }} is failing. The status says why.

      - alert: RpkiJournalFailing
        expr: rpki_supervisor_journal_healthy == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The journal cannot be written, so this time will be missing from the history.

      - alert: RpkiPinned
        expr: rpki_supervisor_pinned == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A pin is in effect, so changes in the RPKI do not reach the routers.

      - alert: RpkiReloadRefused
        expr: rpki_supervisor_reload_refused == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The config files were refused. The old config still runs, but a restart may fail.

      - alert: RpkiPartLeftOff
        expr: rpki_supervisor_left_off_parts > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A source or listener is off because it is misconfigured. The status names it.

      # Lower these two thresholds if your certificates are renewed with less than a week left.
      - alert: RpkiCertificateExpiring
        expr: rpki_supervisor_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The certificate of the {{ $labels.listener }} listener has under a week left. Renew it and reload.

      - alert: RpkiClientCertificateExpiring
        expr: rpki_supervisor_source_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Our client certificate for the source {{ $labels.source }} has under a week left.
