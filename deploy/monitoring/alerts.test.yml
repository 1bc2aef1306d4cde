# `promtool test rules alerts.test.yml`. Beside each series that must raise an alert stands one that
# must not, and each test lists all the alerts that fire.

rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a failover is quiet, and an MDS that stays away is not
    interval: 1m
    input_series:
      - {series: 'up{job="plait", instance="mds1", role="mds"}', values: 1 1 1 0x20}
      - {series: 'up{job="plait", instance="mds2", role="mds"}', values: 1x20}
      - {series: 'up{job="plait", instance="node1", role="mount"}', values: 0x20}
      - {series: 'up{job="other", instance="web"}', values: 0x20}
      - {series: 'plait_mds_info{job="plait", instance="mds1"}', values: 1 1 1 stale}
      - {series: 'plait_mds_info{job="plait", instance="mds2"}', values: _ _ _ _ 1 1 stale}
      - {series: 'plait_mount_connected{job="plait", instance="node2"}', values: 1 1 1 0 1 1 0x20}
    promql_expr_test:
      - expr: &firing count by (alertname, instance, target) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="PlaitMdsDown"}', value: 1}
          - {labels: '{alertname="PlaitServerUnreachable", instance="mds1"}', value: 1}

  - name: the state of the MDS
    interval: 1m
    input_series:
      - {series: 'plait_mds_info{job="plait-a", instance="a"}', values: 1x10}
      - {series: 'plait_mds_recovering{job="plait-a", instance="a"}', values: 1x10}
      - {series: 'plait_mds_restored{job="plait-a", instance="a"}', values: 1x10}
      - {series: 'plait_mds_suspect_files{job="plait-a", instance="a"}', values: 3x10}
      - {series: 'plait_mds_evictions_total{job="plait-a", instance="a"}', values: 0+1x10}
      - {series: 'plait_oss_mds_connected{job="plait-a", instance="oss1"}', values: 0x10}
      - {series: 'plait_mount_connected{job="plait-a", instance="node1"}', values: 0x10}
      - {series: 'plait_mds_info{job="plait-b", instance="b"}', values: 1x10}
      - {series: 'plait_mds_recovering{job="plait-b", instance="b"}', values: 0x8 1 1}
      - {series: 'plait_mds_restored{job="plait-b", instance="b"}', values: 0x10}
      - {series: 'plait_mds_suspect_files{job="plait-b", instance="b"}', values: 0x10}
      - {series: 'plait_mds_evictions_total{job="plait-b", instance="b"}', values: 90x5 91x4}
      - {series: 'plait_target_up{job="plait-b", instance="b", target="0"}', values: 1x10}
      - {series: 'plait_oss_mds_connected{job="plait-b", instance="oss2"}', values: 1x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="PlaitMdsRecovering", instance="a"}', value: 1}
          - {labels: '{alertname="PlaitMdsRestored", instance="a"}', value: 1}
          - {labels: '{alertname="PlaitSuspectFiles", instance="a"}', value: 1}
          - {labels: '{alertname="PlaitEvictions", instance="a"}', value: 1}
          - {labels: '{alertname="PlaitNoTargets", instance="a"}', value: 1}
          - {labels: '{alertname="PlaitCutOffFromMds", instance="oss1"}', value: 1}
          - {labels: '{alertname="PlaitCutOffFromMds", instance="node1"}', value: 1}

  - name: the disk of the MDS
    interval: 5m
    input_series:
      - {series: 'plait_mds_disk_size_bytes{instance="large"}', values: 1e12 1e12}
      - {series: 'plait_mds_disk_used_bytes{instance="large"}', values: 96e10 96e10}
      - {series: 'plait_mds_disk_available_bytes{instance="large"}', values: 4e10 4e10}
      - {series: 'plait_mds_disk_size_bytes{instance="small"}', values: 4e9 4e9}
      - {series: 'plait_mds_disk_used_bytes{instance="small"}', values: 3e9 3e9}
      - {series: 'plait_mds_disk_available_bytes{instance="small"}', values: 1e9 1e9}
      - {series: 'plait_mds_disk_size_bytes{instance="tiny"}', values: 1e9 1e9}
      - {series: 'plait_mds_disk_used_bytes{instance="tiny"}', values: 6e8 6e8}
      - {series: 'plait_mds_disk_available_bytes{instance="tiny"}', values: 4e8 4e8}
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="PlaitMdsNearlyFull", instance="large"}', value: 1}
          - {labels: '{alertname="PlaitMdsNearlyFull", instance="small"}', value: 1}

  - name: targets
    interval: 1m
    input_series:
      - {series: 'plait_target_up{target="0", host="oss1"}', values: 0x10}
      - {series: 'plait_target_up{target="1", host="oss1"}', values: 1x9 0}
      - {series: 'plait_target_stalled{target="9", host="oss1"}', values: 1x10}
      - {series: 'plait_target_stalled{target="1", host="oss1"}', values: 0x9 1}
      - {series: 'plait_target_used_bytes{target="2", host="oss2"}', values: 1000000x10}
      - {series: 'plait_target_available_bytes{target="2", host="oss2"}', values: 2048x10}
      - {series: 'plait_target_used_bytes{target="3", host="oss2"}', values: 95x10}
      - {series: 'plait_target_available_bytes{target="3", host="oss2"}', values: 5x10}
      - {series: 'plait_target_inodes{target="4"}', values: 100x10}
      - {series: 'plait_target_free_inodes{target="4"}', values: 4x10}
      # Some filesystems have no fixed number of inodes.
      - {series: 'plait_target_inodes{target="5"}', values: 0x10}
      - {series: 'plait_target_free_inodes{target="5"}', values: 0x10}
      - {series: 'plait_oss_disk_errors_total{target="6"}', values: 0x5 1x4}
      - {series: 'plait_oss_failed_syncs_total{target="7"}', values: 0x5 1x4}
      # A restart.
      - {series: 'plait_oss_disk_errors_total{target="8"}', values: 9x5 0x4}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="PlaitTargetDown", target="0"}', value: 1}
          - {labels: '{alertname="PlaitTargetStalled", target="9"}', value: 1}
          - {labels: '{alertname="PlaitTargetNearlyFull", target="2"}', value: 1}
          - {labels: '{alertname="PlaitTargetLacksInodes", target="4"}', value: 1}
          - {labels: '{alertname="PlaitDiskErrors", target="6"}', value: 1}
          - {labels: '{alertname="PlaitDiskErrors", target="7"}', value: 1}
    alert_rule_test:
      - alertname: PlaitTargetNearlyFull
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, target: "2", host: oss2}
            exp_annotations:
              summary: Target 2 on oss2 has 2kiB left
              description: Writes to files there will fail. Delete or move files.

  - name: requests and descriptors
    interval: 15s
    input_series:
      - {series: 'plait_oss_requests_in_progress{instance="hung", op="write"}', values: 8x40}
      - {series: 'plait_oss_requests_total{instance="hung", op="write"}', values: 50x40}
      - {series: 'plait_oss_requests_in_progress{instance="busy", op="write"}', values: 8x40}
      - {series: 'plait_oss_requests_total{instance="busy", op="write"}', values: 0+9x40}
      - {series: 'plait_oss_requests_in_progress{instance="idle", op="write"}', values: 0x40}
      - {series: 'plait_oss_requests_total{instance="idle", op="write"}', values: 50x40}
      - {series: 'plait_oss_request_errors_total{instance="oss", kind="io"}', values: 0x20 1x20}
      - {series: 'plait_mds_request_errors_total{instance="mds", kind="io"}', values: 0x20 1x20}
      - {series: 'plait_mds_request_errors_total{instance="fine", kind="other"}', values: 0+9x40}
      - {series: 'plait_build_info{instance="busy"}', values: 1x40}
      - {series: 'process_open_fds{instance="busy"}', values: 91x40}
      - {series: 'process_max_fds{instance="busy"}', values: 100x40}
      - {series: 'process_open_fds{instance="not plait"}', values: 91x40}
      - {series: 'process_max_fds{instance="not plait"}', values: 100x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="PlaitOssStuck", instance="hung"}', value: 1}
          - {labels: '{alertname="PlaitIoErrors", instance="oss"}', value: 1}
          - {labels: '{alertname="PlaitIoErrors", instance="mds"}', value: 1}
          - {labels: '{alertname="PlaitDescriptorsLow", instance="busy"}', value: 1}
