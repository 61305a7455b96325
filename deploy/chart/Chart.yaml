apiVersion: v2
name: kvoffload
description: A KV cache service on each node, whose RAM the node's LLM engines share, and which outlives them
version: 0.2.0
kubeVersion: ">=1.25.0-0"
