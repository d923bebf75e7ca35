# Prometheus rules. The first group needs only the controller's metrics; the second needs the proxies' too.
groups:
  - name: csi-fence-cluster
    rules:
      - alert: CSIFenceTwoWriters
        expr: max(csi_fence_cluster_notes{kind="two-writers"}) > 0
        labels: {severity: critical}
        annotations:
          summary: A volume has a writer without the token.
          runbook: docs/alerts.md#csifencetwowriters
      - alert: CSIFenceVolumeStranded
        expr: max(csi_fence_stranded_volumes) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A silent node holds volumes, and they cannot move without evidence.
          runbook: docs/alerts.md#csifencevolumestranded
      - alert: CSIFenceDetachStuck
        expr: max(csi_fence_detaching_volumes) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A failover waits for the driver to detach a volume from a lost node.
          runbook: docs/alerts.md#csifencedetachstuck
      - alert: CSIFenceConsentMissing
        expr: max(csi_fence_awaiting_consent_volumes) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A silent node keeps its volumes, because too few of its witnesses consent.
          runbook: docs/alerts.md#csifenceconsentmissing
      - alert: CSIFenceRecordDamaged
        expr: max(csi_fence_damaged_records or csi_fence_cluster_notes{kind="damaged"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A record or a journal entry cannot be read, and its volume takes no new pod.
          runbook: docs/alerts.md#csifencerecorddamaged
      - alert: CSIFenceMountUnrecorded
        expr: max(csi_fence_cluster_notes{kind="unrecorded"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A volume is mounted and its record does not say so, so another node could take it.
          runbook: docs/alerts.md#csifencemountunrecorded
      - alert: CSIFenceNodeSilent
        expr: max(csi_fence_silent_nodes) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A proxy's heartbeat has stopped without a shutdown.
          runbook: docs/alerts.md#csifencenodesilent
      - alert: CSIFenceReleaseStuck
        expr: max by (kind) (csi_fence_cluster_notes{kind=~"releasing|sealed"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A volume has been {{ $labels.kind }} for 10 minutes.
          runbook: docs/alerts.md#csifencereleasestuck
      - alert: CSIFenceVolumeTaken
        expr: sum by (evidence) (increase(csi_fence_releases_total{evidence!~"unmounted|scope-off"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A volume was taken from its node, on the evidence {{ $labels.evidence }}.
          runbook: docs/alerts.md#csifencevolumetaken
      - alert: CSIFenceDriverUnwrapped
        expr: >-
          max by (driver) (csi_fence_unwrapped_nodes) > 0
          and max by (driver) (max_over_time(csi_fence_wrapped_nodes[7d])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Driver {{ $labels.driver }} runs without the proxy on some nodes, so a second writer can mount its volumes.
          runbook: docs/alerts.md#csifencedriverunwrapped
      - alert: CSIFenceNothingWrapped
        expr: sum(csi_fence_wrapped_nodes) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: csi-fence is installed and wraps no driver, so it protects nothing.
          runbook: docs/alerts.md#csifencenothingwrapped
      - alert: CSIFenceProtectionLost
        expr: >-
          max by (claim) (csi_fence_claim_protected) == 0
          and max by (claim) (max_over_time(csi_fence_claim_protected[1d])) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Claim {{ $labels.claim }} was protected, and no longer is.
          runbook: docs/alerts.md#csifenceprotectionlost
      - alert: CSIFenceNoController
        expr: absent(csi_fence_controller_leading == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No controller leads, so nothing fails over and the other cluster alerts are blind.
          runbook: docs/alerts.md#csifencenocontroller

  - name: csi-fence-proxy
    rules:
      - alert: CSIFenceWritersSealed
        expr: increase(csi_fence_seals_total{cause=~"promise|lost"}[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: The proxy at {{ $labels.instance }} has stopped writers ({{ $labels.cause }}).
          runbook: docs/alerts.md#csifencewriterssealed
      - alert: CSIFenceStoreUnreachable
        expr: csi_fence_heartbeat_age_seconds > 60
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The proxy at {{ $labels.instance }} cannot write to the store, so no new writer starts there.
          runbook: docs/alerts.md#csifencestoreunreachable
      - alert: CSIFenceDriverLied
        expr: increase(csi_fence_refusals_total{reason="driver-lied"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The driver behind {{ $labels.instance }} answered OK, and the mount table says otherwise.
          runbook: docs/alerts.md#csifencedriverlied
      - alert: CSIFencePodWaiting
        expr: csi_fence_longest_wait_seconds > 900
        labels: {severity: warning}
        annotations:
          summary: A pod at {{ $labels.instance }} has waited for a volume for more than 15 minutes.
          runbook: docs/alerts.md#csifencepodwaiting
      - alert: CSIFenceNotEnforcing
        expr: count(csi_fence_enforcing == 0) > 0
        for: 1d
        labels: {severity: warning}
        annotations:
          summary: Proxies have only observed for a day, and keep no second writer out.
          runbook: docs/alerts.md#csifencenotenforcing
