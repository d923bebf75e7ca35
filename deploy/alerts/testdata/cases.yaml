# Each alert is quiet at one moment, and fires at a later one.
rule_files: [../rules.yaml]
evaluation_interval: 1m
tests:
  - name: two writers page at once, and a waiting pod does not
    interval: 1m
    input_series:
      - {series: 'csi_fence_cluster_notes{kind="two-writers"}', values: 0 0 1}
      - {series: 'csi_fence_cluster_notes{kind="waiting"}', values: 1 1 1}
    alert_rule_test:
      - {alertname: CSIFenceTwoWriters, eval_time: 1m}
      - alertname: CSIFenceTwoWriters
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: A volume has a writer without the token.
              runbook: docs/alerts.md#csifencetwowriters

  - name: an automatic failover is over before a stranded volume pages
    interval: 1m
    input_series:
      - {series: 'csi_fence_stranded_volumes', values: 1 0 1x5}
    alert_rule_test:
      - {alertname: CSIFenceVolumeStranded, eval_time: 3m}
      - alertname: CSIFenceVolumeStranded
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: A silent node holds volumes, and they cannot move without evidence.
              runbook: docs/alerts.md#csifencevolumestranded

  - name: a detach that takes its usual time does not page
    interval: 1m
    input_series:
      - {series: 'csi_fence_detaching_volumes', values: 1 0 1x5}
    alert_rule_test:
      - {alertname: CSIFenceDetachStuck, eval_time: 3m}
      - alertname: CSIFenceDetachStuck
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: A failover waits for the driver to detach a volume from a lost node.
              runbook: docs/alerts.md#csifencedetachstuck

  - name: consent that comes within a minute does not page
    interval: 1m
    input_series:
      - {series: 'csi_fence_awaiting_consent_volumes', values: 1 0 1x5}
    alert_rule_test:
      - {alertname: CSIFenceConsentMissing, eval_time: 2m}
      - alertname: CSIFenceConsentMissing
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: A silent node keeps its volumes, because too few of its witnesses consent.
              runbook: docs/alerts.md#csifenceconsentmissing

  - name: a damaged journal counts like a damaged record
    interval: 1m
    input_series:
      - {series: 'csi_fence_damaged_records', values: 0x5}
      - {series: 'csi_fence_cluster_notes{kind="damaged"}', values: 0 0 1x3}
    alert_rule_test:
      - {alertname: CSIFenceRecordDamaged, eval_time: 2m}
      - alertname: CSIFenceRecordDamaged
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: A record or a journal entry cannot be read, and its volume takes no new pod.
              runbook: docs/alerts.md#csifencerecorddamaged

  - name: adoption at a start does not page
    interval: 1m
    input_series:
      - {series: 'csi_fence_cluster_notes{kind="unrecorded"}', values: 1 0 1x5}
    alert_rule_test:
      - {alertname: CSIFenceMountUnrecorded, eval_time: 3m}
      - alertname: CSIFenceMountUnrecorded
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: A volume is mounted and its record does not say so, so another node could take it.
              runbook: docs/alerts.md#csifencemountunrecorded

  - name: a reboot is not yet a silent node
    interval: 1m
    input_series:
      - {series: 'csi_fence_silent_nodes', values: 1x10}
    alert_rule_test:
      - {alertname: CSIFenceNodeSilent, eval_time: 4m}
      - alertname: CSIFenceNodeSilent
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A proxy's heartbeat has stopped without a shutdown.
              runbook: docs/alerts.md#csifencenodesilent

  - name: an unmount may take a while
    interval: 1m
    input_series:
      - {series: 'csi_fence_cluster_notes{kind="releasing"}', values: 1x15}
      - {series: 'csi_fence_cluster_notes{kind="waiting"}', values: 1x15}
    alert_rule_test:
      - {alertname: CSIFenceReleaseStuck, eval_time: 9m}
      - alertname: CSIFenceReleaseStuck
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, kind: releasing}
            exp_annotations:
              summary: A volume has been releasing for 10 minutes.
              runbook: docs/alerts.md#csifencereleasestuck

  - name: an ordinary release is no news
    interval: 1m
    input_series:
      - {series: 'csi_fence_releases_total{evidence="unmounted"}', values: 0+1x5}
      - {series: 'csi_fence_releases_total{evidence="scope-off"}', values: 0+1x5}
      - {series: 'csi_fence_releases_total{evidence="declared-dead"}', values: 0 0 0 1}
    alert_rule_test:
      - {alertname: CSIFenceVolumeTaken, eval_time: 2m}
      - alertname: CSIFenceVolumeTaken
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, evidence: declared-dead}
            exp_annotations:
              summary: A volume was taken from its node, on the evidence declared-dead.
              runbook: docs/alerts.md#csifencevolumetaken

  - name: a driver that was wrapped is missed, also under a new leader, and one that never was is not
    interval: 1m
    input_series:
      - {series: 'csi_fence_wrapped_nodes{driver="disk",instance="a"}', values: 2 2 stale}
      - {series: 'csi_fence_wrapped_nodes{driver="disk",instance="b"}', values: _ _ 0x20}
      - {series: 'csi_fence_unwrapped_nodes{driver="disk",instance="b"}', values: _ _ 2x20}
      - {series: 'csi_fence_wrapped_nodes{driver="secrets",instance="b"}', values: _ _ 0x20}
      - {series: 'csi_fence_unwrapped_nodes{driver="secrets",instance="b"}', values: _ _ 2x20}
    alert_rule_test:
      - {alertname: CSIFenceDriverUnwrapped, eval_time: 6m}
      - alertname: CSIFenceDriverUnwrapped
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, driver: disk}
            exp_annotations:
              summary: Driver disk runs without the proxy on some nodes, so a second writer can mount its volumes.
              runbook: docs/alerts.md#csifencedriverunwrapped
      - {alertname: CSIFenceNothingWrapped, eval_time: 16m}
      - alertname: CSIFenceNothingWrapped
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: csi-fence is installed and wraps no driver, so it protects nothing.
              runbook: docs/alerts.md#csifencenothingwrapped

  - name: only a claim that was protected can lose its protection
    interval: 1m
    input_series:
      - {series: 'csi_fence_claim_protected{claim="db/data",driver="disk"}', values: 1 0x15}
      - {series: 'csi_fence_claim_protected{claim="web/shared",driver="disk"}', values: 0x16}
    alert_rule_test:
      - {alertname: CSIFenceProtectionLost, eval_time: 10m}
      - alertname: CSIFenceProtectionLost
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, claim: db/data}
            exp_annotations:
              summary: Claim db/data was protected, and no longer is.
              runbook: docs/alerts.md#csifenceprotectionlost

  - name: a standby alone is no controller
    interval: 1m
    input_series:
      - {series: 'csi_fence_controller_leading{instance="a"}', values: 1x6 stale}
      - {series: 'csi_fence_controller_leading{instance="b"}', values: 0x15}
    alert_rule_test:
      - {alertname: CSIFenceNoController, eval_time: 11m}
      - alertname: CSIFenceNoController
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: No controller leads, so nothing fails over and the other cluster alerts are blind.
              runbook: docs/alerts.md#csifencenocontroller

  - name: a seal that was asked for does not page
    interval: 1m
    input_series:
      - {series: 'csi_fence_seals_total{instance="n1", cause="asked"}', values: 0 1 1 1}
      - {series: 'csi_fence_seals_total{instance="n1", cause="promise"}', values: 0 0 0 1}
    alert_rule_test:
      - {alertname: CSIFenceWritersSealed, eval_time: 2m}
      - alertname: CSIFenceWritersSealed
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1, cause: promise}
            exp_annotations:
              summary: The proxy at n1 has stopped writers (promise).
              runbook: docs/alerts.md#csifencewriterssealed

  - name: one late heartbeat is no outage
    interval: 1m
    input_series:
      - {series: 'csi_fence_heartbeat_age_seconds{instance="n1"}', values: 5 65 5 65 125}
    alert_rule_test:
      - {alertname: CSIFenceStoreUnreachable, eval_time: 3m}
      - alertname: CSIFenceStoreUnreachable
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1}
            exp_annotations:
              summary: The proxy at n1 cannot write to the store, so no new writer starts there.
              runbook: docs/alerts.md#csifencestoreunreachable

  - name: refusing a second writer is no fault
    interval: 1m
    input_series:
      - {series: 'csi_fence_refusals_total{instance="n1", reason="held"}', values: 0+5x5}
      - {series: 'csi_fence_refusals_total{instance="n1", reason="driver-lied"}', values: 0 0 0 1}
    alert_rule_test:
      - {alertname: CSIFenceDriverLied, eval_time: 2m}
      - alertname: CSIFenceDriverLied
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, reason: driver-lied}
            exp_annotations:
              summary: The driver behind n1 answered OK, and the mount table says otherwise.
              runbook: docs/alerts.md#csifencedriverlied

  - name: a pod may wait for a quarter of an hour
    interval: 1m
    input_series:
      - {series: 'csi_fence_longest_wait_seconds{instance="n1"}', values: 0+60x20}
    alert_rule_test:
      - {alertname: CSIFencePodWaiting, eval_time: 15m}
      - alertname: CSIFencePodWaiting
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1}
            exp_annotations:
              summary: A pod at n1 has waited for a volume for more than 15 minutes.
              runbook: docs/alerts.md#csifencepodwaiting

  - name: observing may last a day
    interval: 1m
    input_series:
      - {series: 'csi_fence_enforcing{instance="n1"}', values: 0x1500}
      - {series: 'csi_fence_enforcing{instance="n2"}', values: 1x1500}
    alert_rule_test:
      - {alertname: CSIFenceNotEnforcing, eval_time: 23h}
      - alertname: CSIFenceNotEnforcing
        eval_time: 24h
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Proxies have only observed for a day, and keep no second writer out.
              runbook: docs/alerts.md#csifencenotenforcing
