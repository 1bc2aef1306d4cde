# Alert rules for Plait; docs/monitoring.md describes them.
# After a change, run `promtool test rules alerts.test.yml`.

groups:
  - name: plait
    rules:
      - alert: PlaitMdsDown
        expr: group by (job) (up{job=~"plait.*"}) unless on (job) plait_mds_info
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No MDS of {{ $labels.job }} answers"
          description: "Everything waits. Start the MDS, or give its disk to the standby."

      - alert: PlaitMdsRecovering
        expr: plait_mds_recovering == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The MDS at {{ $labels.instance }} still waits for its clients"
          description: "It serves nobody until they are back or evicted. See its log."

      - alert: PlaitMdsRestored
        expr: plait_mds_restored == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The MDS at {{ $labels.instance }} was restored, and refuses mounts"
          description: "Run `plait fsck --repair`."

      - alert: PlaitMdsNearlyFull
        expr: >-
          plait_mds_disk_available_bytes < (plait_mds_disk_used_bytes + plait_mds_disk_available_bytes) / 20
          or plait_mds_disk_available_bytes < clamp_max(plait_mds_disk_size_bytes / 3, 2 ^ 30)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The MDS at {{ $labels.instance }} has {{ $value | humanize1024 }}B left"
          description: "New files will fail. Delete files, or grow its disk."

      - alert: PlaitNoTargets
        expr: plait_mds_info unless on (job, instance) plait_target_up
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} has no targets"
          description: "Start an object server."

      - alert: PlaitTargetDown
        expr: plait_target_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Target {{ $labels.target }} on {{ $labels.host }} is down"
          description: "Files with objects there wait. Start its server, or see its log."

      - alert: PlaitTargetStalled
        expr: plait_target_stalled == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The disk of target {{ $labels.target }} on {{ $labels.host }} does not answer"
          description: "Files with objects there wait. See `dmesg` on that server."

      - alert: PlaitTargetNearlyFull
        expr: >-
          plait_target_available_bytes < (plait_target_used_bytes + plait_target_available_bytes) / 20
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Target {{ $labels.target }} on {{ $labels.host }} has {{ $value | humanize1024 }}B left"
          description: "Writes to files there will fail. Delete or move files."

      - alert: PlaitTargetLacksInodes
        expr: plait_target_free_inodes < plait_target_inodes / 20
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Target {{ $labels.target }} on {{ $labels.host }} has {{ $value }} inodes left"
          description: "New objects there will fail. Delete or move files."

      - alert: PlaitSuspectFiles
        expr: plait_mds_suspect_files > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} files of {{ $labels.job }} may have lost changes"
          description: "`plait fsck` lists them. Tell their owners, then run it with --repair."

      - alert: PlaitDiskErrors
        expr: >-
          increase(plait_oss_disk_errors_total[15m]) > 0
          or increase(plait_oss_failed_syncs_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "The disk of target {{ $labels.target }} at {{ $labels.instance }} fails"
          description: "Mend the array, restart the object server, and run `plait fsck`."

      - alert: PlaitIoErrors
        expr: >-
          sum by (job, instance) (increase(plait_mds_request_errors_total{kind="io"}[15m])) > 0
          or sum by (job, instance) (increase(plait_oss_request_errors_total{kind="io"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} answers with I/O errors"
          description: "Its log has the cause, and `plait fsck` names damaged files."

      - alert: PlaitOssStuck
        expr: >-
          sum by (job, instance) (plait_oss_requests_in_progress) > 0
          and sum by (job, instance) (rate(plait_oss_requests_total[1m])) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has requests, and answers none"
          description: "A disk may hang. See `dmesg` there."

      - alert: PlaitServerUnreachable
        expr: up{job=~"plait.*", role!="mount"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped"
          description: "A server or a standby is down or frozen, or the route to it is."

      - alert: PlaitCutOffFromMds
        expr: >-
          (plait_oss_mds_connected == 0 or plait_mount_connected == 0) and on (job) plait_mds_info
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not reach the MDS, which is up"
          description: "See its log, and mend the route."

      - alert: PlaitEvictions
        expr: increase(plait_mds_evictions_total[15m]) > 5
        labels: {severity: warning}
        annotations:
          summary: "The MDS at {{ $labels.instance }} has evicted many clients"
          description: "Its log names them. If those nodes are healthy, raise session_term."

      - alert: PlaitDescriptorsLow
        expr: process_open_fds / process_max_fds > 0.9 and on (job, instance) plait_build_info
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is running out of file descriptors"
          description: "Raise its hard limit on open files, and restart it."
