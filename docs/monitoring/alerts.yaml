# Prometheus rules for vLLM engines that use kvoffload. Only a failed audit pages: the other faults cost a recompute.
groups:
  - name: kvoffload
    rules:
      - alert: KVOffloadBypassed
        expr: >-
          sum by (instance, model_name, reason) (increase(vllm:kvoffload_bypasses_total{reason=~"unsupported|not_causal|dynamic_rope|code_changed|hook_missing|unknown_field|step_failed|weights_.*|adapter_.*|media_.*"}[15m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} goes around the cache: {{ $labels.reason }}"
          description: The engine's log has the cause and the remedy, on a line that names kvoffload.

      - alert: KVOffloadLeftOff
        expr: sum by (instance, model_name) (rate(vllm:kvoffload_bypasses_total{reason="mode_off"}[15m])) > 0
        for: 4h
        labels:
          severity: info
        annotations:
          summary: "The cache of {{ $labels.instance }} has been off for four hours"
          description: Set the store's mode back to on if the incident is over.

      - alert: KVOffloadDamage
        expr: sum by (instance) (increase(vllm:kvoffload_errors_total{kind=~"damaged_packs|damaged_shared_packs"}[1h])) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} found damaged KV, and recomputed it"
          description: This is expected after a power loss. Otherwise check the disk, and run kvoffload verify.

      - alert: KVOffloadAuditFailed
        expr: sum by (instance, model_name) (increase(vllm:kvoffload_audits_total{result="failed"}[1h])) > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} computes other KV than the cache holds"
          description: The stored KV or this engine is wrong. The engine's log names the pack, and the command that purges it.

      - alert: KVOffloadStopped
        expr: max by (instance, reason) (vllm:kvoffload_stopped) > 0
        labels:
          severity: warning
        annotations:
          summary: "The connector of {{ $labels.instance }} has stopped, and the engine serves uncached: {{ $labels.reason }}"
          description: The engine's log has the cause. Remove it, and restart the engine.

      - alert: KVOffloadSharedTierOut
        expr: sum by (instance) (rate(vllm:kvoffload_misses_total{reason=~"shared_down|shared_timeout"}[5m])) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} goes on without the shared tier"
          description: Check the network, the credentials and the tier itself. Local tiers still serve.

      - alert: KVOffloadErrors
        expr: sum by (instance, kind) (rate(vllm:kvoffload_errors_total{kind!~"damaged_.*"}[5m])) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} keeps meeting cache errors: {{ $labels.kind }}"
          description: The engine's log has the cause.

      - alert: KVOffloadSlowTier
        expr: >-
          sum by (instance) (rate(vllm:kvoffload_misses_total{reason=~"timeout|lookup_timeout|slow_tier"}[5m]))
          > 0.05 * sum by (instance) (rate(vllm:kvoffload_requests_total[5m]))
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Over 5% of the requests of {{ $labels.instance }} miss because the store is slow"
          description: Check the latency of the store's disk, and what else is using it.

      - alert: KVOffloadSavesDropped
        expr: >-
          sum by (instance, reason) (rate(vllm:kvoffload_dropped_saves_total{reason=~"shed|reused|stalled|disk_full|error"}[5m])) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} keeps dropping saves: {{ $labels.reason }}"
          description: >-
            shed, reused: the disk is slower than the engine, or ram_size is too small for its bursts. stalled: it hangs.
            disk_full: free some space on the volume. error: see the engine's log.
